"""The fine-tuning and architecture search examples, at small size."""

from importlib.util import find_spec

import jax
import numpy as np
import pytest

torch = pytest.importorskip("torch")

import jaxseg
from examples import search
from jaxseg.sharding.gpus import described_gpus
from tests.training.helpers import tensors, trainer, write_pairs

pytestmark = pytest.mark.slow


@pytest.mark.tiny
@pytest.mark.parametrize(
    ("devices", "design", "options"),
    [
        (2, {}, {}),
        (6, {"self_attention": True, "act_cls": torch.nn.Mish}, {"monitor": "iou"}),
    ],
)
def test_a_learner_is_tuned_and_gets_its_best_weights_back(tmp_path, devices, design, options):
    pytest.importorskip("fastai")
    from examples import fine_tune
    from tests.training.learners import narrow_resnet

    torch.manual_seed(0)
    _, images, _, masks = write_pairs(tmp_path, [(40, 48)] * 10, values=(0, 1), suffix="_P")
    learn = fine_tune.learner(images, masks, 2, narrow_resnet, pretrained=False, **design)
    before = learn.model[0][0].weight.clone()
    history = fine_tune.fine_tune(learn, (2, 4), 1e-2, mesh=jax.devices()[:devices], **options)
    assert not learn.model[0][0].weight.equal(before)
    assert history[-1]["loss"] < history[0]["loss"]

    best = max(history, key=lambda row: row.get(options.get("monitor", "foreground_accuracy"), 0))
    x, labels = learn.dls.valid.one_batch()
    logits = learn.model.eval()(x)
    chosen, truth = logits.argmax(1).numpy(), labels.numpy()
    assert learn.loss_func(logits, labels).item() == pytest.approx(best["validation_loss"], 0.01)
    assert (chosen & truth).sum() / (chosen | truth).sum() == pytest.approx(best["iou"], abs=0.01)


@pytest.mark.tiny
def test_the_search_trains_the_plain_tensors(tmp_path, capsys):
    with jax.set_mesh(jaxseg.make_mesh(height=2, width=2)):
        search.main([str(tmp_path), "--layers", "1", "--width", "4", "--steps", "4"])
    before, after = (
        tensors(jaxseg.load(tmp_path / n)) for n in ("supernet.jaxseg", "model.jaxseg")
    )
    assert all((before[name] != after[name]).all() for name in ("alphas", "betas", "head.weight"))
    assert "Layer 0: " in capsys.readouterr().out


@pytest.mark.skipif(not find_spec("jax_cuda12_plugin"), reason="no CUDA plugin")
def test_a_search_of_18_gb_takes_under_9_on_each_of_four_cards():
    model = jaxseg.from_torch(search.Supernet(1024, 8), (3, 16, 24))
    x, labels = np.zeros((1, 224, 224, 3), np.float32), np.zeros((1, 224, 224, 1), np.int32)

    def needed(count):
        trained = trainer(model, described_gpus("t4", count), search.optimizers(9), memory="1TB")
        return trained.program(x, labels).bytes_per_device

    one, four = needed(1), needed(4)
    print(one / 1e9, four / 1e9)
    assert one > 18e9 and four < 9e9
