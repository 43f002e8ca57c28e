"""Plain ViT encoders, whose position embeddings are resized and whose class token rides along."""

import pytest

torch = pytest.importorskip("torch")
timm = pytest.importorskip("timm")
transformers = pytest.importorskip("transformers")
from skimage import data, transform
from torch import nn

import jaxseg
from tests.helpers import error, gathered, picture
from tests.torch_helpers import run

pytestmark = pytest.mark.slow


class TimmSegmenter(nn.Module):
    def __init__(self):
        super().__init__()
        self.vit = timm.models.VisionTransformer(
            32, 4, embed_dim=48, depth=2, num_heads=6, reg_tokens=2, dynamic_img_size=True
        )
        self.head = nn.Conv2d(48, 3, 1)

    def forward(self, x):
        (features,) = self.vit.forward_intermediates(x, 1, intermediates_only=True)
        return self.head(features)


class DinoSegmenter(nn.Module):
    def __init__(self, encoder):
        super().__init__()
        self.encoder, self.head = encoder, nn.Conv2d(encoder.config.hidden_size, 3, 1)

    def forward(self, x):
        patches = self.encoder(x).last_hidden_state[:, 1:]
        grid = patches.reshape(x.shape[0], x.shape[2] // 14, x.shape[3] // 14, -1)
        return self.head(grid.permute(0, 3, 1, 2))


def test_timms_vit_is_exact_at_its_own_size_and_others_and_gathers_only_keys():
    torch.manual_seed(0)
    module = TimmSegmenter().eval()
    model = jaxseg.from_torch(module, (3, 48, 64))
    predictor = jaxseg.Predictor(model, jaxseg.make_mesh(height=2, width=2))
    for size in ((32, 32), (16, 64), (136, 240)):
        x = picture((1, *size, 3))
        assert error(predictor.logits(x), run(module, x)) <= 1e-5
    assert gathered(predictor.lower(x.shape).compile()) == []


@pytest.mark.exhaustive
def test_pretrained_dinov2_with_a_linear_head_is_exact():
    torch.manual_seed(0)
    module = DinoSegmenter(transformers.AutoModel.from_pretrained("facebook/dinov2-small")).eval()
    model = jaxseg.from_torch(module, (3, 98, 140))
    x = transform.resize(data.chelsea(), (518, 924)).astype("float32")[None]
    predictor = jaxseg.Predictor(model, jaxseg.make_mesh(height=2, width=2))
    assert error(predictor.logits(x), run(module, x)) <= 1e-4
    # A patch of 14 rows may lie across two shards.
    assert gathered(predictor.lower(x.shape).compile(), halo_rows=13) == []
