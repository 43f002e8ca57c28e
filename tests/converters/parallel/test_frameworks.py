"""Other people's training loops, with one line changed, against the same loops as they were."""

import types

import jax
import pytest

torch = pytest.importorskip("torch")

import jaxseg
from examples import search
from tests.converters.parallel.helpers import Small, assert_alike, assert_same_run, image, twins
from tests.training.helpers import write_pairs

pytestmark = [pytest.mark.slow, pytest.mark.tiny]
ATTENTION = {"self_attention": True, "act_cls": torch.nn.Mish}


def batches(*shape, classes=2):
    images = [image(*shape, seed=seed) for seed in range(3)]
    return [(x, (x[:, :1] > 0).long() * (classes - 1)) for x in images]


@pytest.mark.parametrize(
    ("encoder", "devices", "design"),
    [
        pytest.param("narrow", 4, {}, id="narrow", marks=pytest.mark.exhaustive),
        pytest.param("resnet34", 4, {}, id="resnet34", marks=pytest.mark.exhaustive),
        pytest.param("resnet34", 6, ATTENTION, id="attention", marks=pytest.mark.exhaustive),
    ],
)
def test_fastai_fine_tunes(tmp_path, encoder, devices, design):
    fastai = pytest.importorskip("fastai.vision.all")
    from examples import fine_tune
    from tests.training.learners import narrow_resnet

    _, images, _, masks = write_pairs(tmp_path, [(75, 101)] * 5, values=(0, 1), suffix="_P")

    def tuned(wrap):
        fastai.set_seed(0)
        build = narrow_resnet if encoder == "narrow" else fastai.resnet34
        learn = fine_tune.learner(images, masks, 2, build, pretrained=False, **design)
        learn.model = wrap(learn.model)
        losses = []
        learn.add_cb(fastai.Callback(after_loss=lambda each: losses.append(float(each.loss))))
        # Adam turns rounding into whole steps where a gradient is zero in theory.
        learn.opt_func = fastai.partial(fastai.Adam, eps=1e-2)
        with learn.no_bar(), learn.no_logging():
            fine_tune.fine_tune(learn.to_fp16(), epochs=2)
        return learn, losses

    theirs, expected = tuned(lambda model: model)
    ours, losses = tuned(lambda model: jaxseg.SpatialParallel(model, jax.devices()[:devices]))
    assert len(losses) == 9 and losses == pytest.approx(expected, rel=1e-3)
    assert len({group["lr"] for group in ours.opt.param_groups}) > 1
    # The best weights were saved through the wrapper, and load without it.
    theirs.load("model", with_opt=False)
    assert_alike(dict(theirs.model.state_dict()), dict(ours.model.state_dict()), 0)


def test_a_lightning_module(tmp_path):
    lightning = pytest.importorskip("lightning")

    class Segmenter(lightning.LightningModule):
        def __init__(self, net):
            super().__init__()
            self.net, self.losses = net, []

        def training_step(self, batch, _):
            self.losses.append(
                torch.nn.functional.cross_entropy(self.net(batch[0]), batch[1][:, 0])
            )
            return self.losses[-1]

        validation_step = training_step

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.1, momentum=0.9, weight_decay=0.01)

    def loop(net):
        data, module = batches(2, 2, 27, 35), Segmenter(net)
        quiet = {"logger": False, "enable_progress_bar": False, "default_root_dir": tmp_path}
        trainer = lightning.Trainer(max_epochs=1, precision="64-true", accelerator="cpu", **quiet)
        trainer.fit(module, *(torch.utils.data.DataLoader(data, None) for _ in range(2)))
        saved = torch.load(trainer.checkpoint_callback.best_model_path)["state_dict"]
        Segmenter(Small().double()).load_state_dict(saved)
        return module.losses

    assert_same_run(loop, *twins())


def test_nnunets_own_trainer_with_deep_supervision(monkeypatch):
    monkeypatch.setenv("nnUNet_compile", "false")
    nnunet = pytest.importorskip("nnunetv2.training.nnUNetTrainer.nnUNetTrainer").nnUNetTrainer
    from dynamic_network_architectures.architectures.unet import PlainConvUNet
    from nnunetv2.utilities.label_handling.label_handling import LabelManager

    def build():
        norm = {"norm_op": torch.nn.InstanceNorm3d, "norm_op_kwargs": {"affine": True}}
        options = {"nonlin": torch.nn.LeakyReLU, "deep_supervision": True, **norm}
        return PlainConvUNet(
            1, 4, (2, 3, 4, 4), torch.nn.Conv3d, 3, (1, 2, 2, 2), 1, 2, 1, **options
        )

    def loop(network):
        # Its constructor wants a dataset on disk, which a step does not.
        trainer = object.__new__(nnunet)
        strides = [[1] * 3, *[[2] * 3] * 3]
        vars(trainer).update(
            network=network,
            device=torch.device("cpu"),
            grad_scaler=None,
            is_ddp=False,
            enable_deep_supervision=True,
            initial_lr=0.01,
            weight_decay=3e-5,
            num_epochs=1,
            label_manager=LabelManager({"background": 0, "organ": 1}, None),
            configuration_manager=types.SimpleNamespace(
                batch_dice=True, pool_op_kernel_sizes=strides
            ),
        )
        trainer.loss, trainer.optimizer = trainer._build_loss(), trainer.configure_optimizers()[0]
        found = []
        for x, labels in batches(2, 1, 8, 24, 40):
            targets = [labels[..., ::n, ::n, ::n] for n in (1, 2, 4)]
            found.append(torch.tensor(trainer.train_step({"data": x, "target": targets})["loss"]))
        trainer.set_deep_supervision_enabled(False)
        with torch.no_grad():
            return [*found, network.eval()(x)]

    plain, wrapped = twins(build)
    assert_same_run(loop, plain, wrapped)
    assert wrapped.decoder.seg_layers[0].weight.grad is None


@pytest.mark.exhaustive
def test_a_monai_loop_with_sliding_windows():
    monai = pytest.importorskip("monai")

    def loop(model):
        criterion = monai.losses.DiceCELoss(to_onehot_y=True, softmax=True)
        optimizer, found = torch.optim.SGD(model.parameters(), 0.1), []
        for x, labels in batches(1, 1, 10, 14, 18):
            optimizer.zero_grad()
            y = model(monai.data.MetaTensor(x, meta={"name": "scan"}))
            assert y.meta["name"] == "scan"
            loss = criterion(y, labels)
            loss.backward()
            optimizer.step()
            found.append(loss.as_tensor())
        with torch.no_grad():
            whole = monai.data.MetaTensor(image(1, 1, 13, 17, 19))
            windows = monai.inferers.sliding_window_inference(whole, (10, 14, 18), 4, model.eval())
        return [*found, windows.as_tensor()]

    assert_same_run(loop, *twins(lambda: monai.networks.nets.UNet(3, 1, 2, (4, 6), (2,), 3, 3, 1)))


@pytest.mark.exhaustive
def test_an_architecture_search_with_two_optimisers():
    def build():
        net = search.Supernet(width=4, layers=1)
        net.alphas, net.betas = (
            t.detach().double().requires_grad_() for t in (net.alphas, net.betas)
        )
        return net

    def loop(model):
        weights = torch.optim.SGD(model.parameters(), 0.025, momentum=0.9, weight_decay=3e-4)
        architecture = torch.optim.Adam([model.alphas, model.betas], 3e-3)
        for x, labels in batches(1, 3, 27, 35):
            for optimizer, turn in ((architecture, 2), (weights, 3)):
                optimizer.zero_grad()
                torch.nn.functional.cross_entropy(model(x.flip(turn)), labels[:, 0]).backward()
                optimizer.step()
        return [model.alphas, model.betas]

    assert_same_run(loop, *twins(build))


@pytest.mark.exhaustive
def test_hugging_faces_trainer_on_a_segformer(tmp_path, runs):
    transformers = pytest.importorskip("transformers")
    config = transformers.SegformerConfig(
        num_encoder_blocks=2,
        depths=[1, 1],
        sr_ratios=[2, 1],
        hidden_sizes=[4, 8],
        patch_sizes=[7, 3],
        strides=[4, 2],
        num_attention_heads=[1, 2],
        mlp_ratios=[2, 2],
        decoder_hidden_size=4,
        num_labels=3,
        classifier_dropout_prob=0,
        drop_path_rate=0.3,
    )
    # The Trainer drops the columns that the model's `forward` does not name.
    data = [
        {"pixel_values": x[0], "labels": labels[0, 0].index_fill(0, torch.tensor(0), 255), "id": 0}
        for x, labels in 2 * batches(1, 3, 45, 59, classes=3)
    ]

    def loop(model):
        arguments = transformers.TrainingArguments(
            tmp_path,
            per_device_train_batch_size=2,
            per_device_eval_batch_size=2,
            num_train_epochs=1,
            optim="sgd",
            learning_rate=0.1,
            save_strategy="no",
            report_to=[],
            use_cpu=True,
            disable_tqdm=True,
        )
        trainer = transformers.Trainer(model, arguments, train_dataset=data)
        trainer.train()
        trainer.save_model(tmp_path / "saved")
        saved = transformers.SegformerForSemanticSegmentation.from_pretrained(tmp_path / "saved")
        assert_alike(dict(saved.double().state_dict()), dict(model.state_dict()), 0)
        return [torch.as_tensor(trainer.predict(data).predictions)]

    assert_same_run(loop, *twins(lambda: transformers.SegformerForSemanticSegmentation(config)))
    # Each step, and each batch of the prediction, is one program with its loss.
    assert len(runs) == 6
