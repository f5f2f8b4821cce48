"""Lightning, with sparsify in configure_optimizers."""

import lightning
import pytest
import torch
from lightning.pytorch.callbacks import EMAWeightAveraging, StochasticWeightAveraging, WeightAveraging
from lightning.pytorch.core.optimizer import LightningOptimizer
from lightning.pytorch.plugins.environments import TorchElasticEnvironment
from lightning.pytorch.strategies import DDPStrategy

from regrow import stateful
from regrow.stateful import sparsify
from tests.helpers import LATER_CONFIGS, assert_same
from tests.stacks.ranks import on_ranks, rank
from tests.stacks.recipes import recipe
from tests.stacks.runs import (
    ALGORITHMS,
    FINAL_SPARSITY,
    STEPS,
    alone,
    assert_changed,
    assert_matches,
    assert_resumes,
    assert_sparse,
    batch,
    config_of,
    net,
    outcome,
)

pytestmark = pytest.mark.filterwarnings("ignore::lightning.fabric.utilities.warnings.PossibleUserWarning")


def module_of(config, seed=0, dtype=torch.float64, **methods):
    module = recipe("Lightning", config=config).Sparse
    return type("Changed", (module,), methods)(net(seed, dtype))


def fit(module, epochs, checkpoint=None, **options):
    """Four batches an epoch."""
    if torch.distributed.is_initialized():
        options.update(strategy=DDPStrategy(cluster_environment=TorchElasticEnvironment()), devices=2)
    quiet = dict.fromkeys(("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False)
    trainer = lightning.Trainer(accelerator="cpu", max_epochs=epochs, use_distributed_sampler=False, **quiet, **options)
    batches = [batch(step, next(module.parameters()).dtype) for step in range(4)]
    trainer.fit(module, torch.utils.data.DataLoader(batches, batch_size=None), ckpt_path=checkpoint)
    return trainer, outcome(module, trainer.optimizers[0])


def broken_and_unbroken(make, folder, seed=0, **options):
    trainer, middle = fit(make(seed), 2, **options)
    trainer.save_checkpoint(folder / "middle.ckpt")
    return middle, fit(make(seed + 7), 6, folder / "middle.ckpt", **options)[1], fit(make(seed), 6, **options)[1]


@pytest.mark.parametrize(
    "options",
    [{}, {"accumulate_grad_batches": 2, "gradient_clip_val": 0.05}, {"precision": "bf16-mixed"}],
    ids=["plain", "accumulated and clipped", "mixed precision"],
)
@pytest.mark.parametrize("algorithm", [*ALGORITHMS, "set"])
def test_a_resumed_run_is_bit_identical(algorithm, options, tmp_path):
    results = broken_and_unbroken(
        lambda seed: module_of(config_of(algorithm), seed, torch.float32), tmp_path, **options
    )
    assert_resumes(results, algorithm)
    assert results[1]["step"] == 24 // options.get("accumulate_grad_batches", 1)


def test_latent_weights_and_scores_resume_bit_for_bit(tmp_path):
    middle, resumed, unbroken = broken_and_unbroken(lambda seed: module_of(LATER_CONFIGS["movement"], seed), tmp_path)
    assert_same(resumed, unbroken)
    assert not torch.equal(middle["masks"]["model.0.weight"], unbroken["masks"]["model.0.weight"])


@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_it_trains_as_the_plain_loop_does(algorithm):
    result = fit(module_of(config_of(algorithm)), 3, gradient_clip_val=0.05)[1]
    module = module_of(config_of(algorithm))
    optimizer = module.configure_optimizers()
    for step in range(12):
        optimizer.zero_grad()
        module.training_step(batch(step % 4), step).backward()
        torch.nn.utils.clip_grad_norm_(module.parameters(), 0.05)
        optimizer.step()
    assert_same(result, outcome(module, optimizer))


@pytest.mark.parametrize("packed", [False, True])
def test_our_optimizer_with_a_scheduler(packed, tmp_path):
    def configure_optimizers(self):
        optimizer = sparsify(self, stateful.AdamW(self.parameters()), config_of("rigl", packed=packed))
        return [optimizer], [{"scheduler": torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9), "interval": "step"}]

    def make(seed):
        return module_of(None, seed, configure_optimizers=configure_optimizers)

    assert_resumes(broken_and_unbroken(make, tmp_path), "rigl")


def test_manual_optimization_reaches_our_methods_through_the_proxy():
    seen = []

    def training_step(self, batch, index):
        optimizer = self.optimizers()
        optimizer.zero_grad()
        self.manual_backward(torch.nn.functional.mse_loss(self.model(batch[0]), batch[1]))
        optimizer.step()
        optimizer.load_state_dict(optimizer.state_dict())
        seen.append(optimizer.masks())

    module = module_of(config_of("rigl"), training_step=training_step)
    module.automatic_optimization = False
    result = fit(module, 3)[1]
    assert_same(result, fit(module_of(config_of("rigl")), 3)[1])
    assert_same(seen[-1], result["masks"])


def test_a_second_fit_keeps_the_zeros_and_trains_on():
    module = module_of({"sparsity": 0.7})
    first, second = fit(module, 1)[1], fit(module, 1)[1]
    assert_same(first["masks"], second["masks"])
    assert_sparse(second, 0.7)
    assert_changed(first["weights"], second["weights"])


def test_a_checkpoint_denser_than_the_first_mask_is_refused(tmp_path):
    config = config_of("gmp", sparsity=[0.8, 0.3])
    fit(module_of(config), 1)[0].save_checkpoint(tmp_path / "denser.ckpt")
    with pytest.raises(RuntimeError, match="sparsify pruned weights of 'model.0.weight'.*Load the weights again"):
        fit(module_of(config, 7), 2, tmp_path / "denser.ckpt")


def test_a_denser_checkpoint_resumes_when_its_weights_are_loaded_again(tmp_path):
    def on_load_checkpoint(self, checkpoint):
        self.loaded = checkpoint["state_dict"]

    def on_train_start(self):
        if hasattr(self, "loaded"):
            self.load_state_dict(self.loaded)

    def make(seed):
        config = config_of("gmp", sparsity=[0.8, 0.3, 0.4], update={"freq": 3})
        return module_of(config, seed, on_load_checkpoint=on_load_checkpoint, on_train_start=on_train_start)

    assert_same(*broken_and_unbroken(make, tmp_path)[1:])


@pytest.mark.parametrize("algorithm", ALGORITHMS)
@pytest.mark.parametrize(
    "averaging",
    [lambda: EMAWeightAveraging(decay=0.9), WeightAveraging, lambda: StochasticWeightAveraging(1e-3, 1, device=None)],
    ids=["ema", "mean", "swa"],
)
def test_an_average_ends_sparse(averaging, algorithm, tmp_path):
    plain, validated = recipe("Lightning", config=config_of(algorithm)).Sparse, []

    def strays(weights, masks):
        return sum(int(weights[name][~mask].count_nonzero()) for name, mask in masks.items())

    class Validated(recipe("Weight averaging", Sparse=plain).Averaged):
        def validation_step(self, batch, index):
            validated.append(strays(self.state_dict(), self.trainer.optimizers[0].masks()))

        def val_dataloader(self):
            return torch.utils.data.DataLoader([batch(0)], batch_size=None)

    dense = fit(plain(net()), 4, callbacks=[averaging()])[1]
    assert strays(dense["weights"], dense["masks"])

    trainer, result = fit(Validated(net()), 4, callbacks=[averaging()], check_val_every_n_epoch=3)
    assert_sparse(result, FINAL_SPARSITY[algorithm])
    assert validated[1:] == [0]  # the first is the sanity check
    for weights_only in (False, True):
        trainer.save_checkpoint(tmp_path / "last.ckpt", weights_only=weights_only)
        assert_same(dict(torch.load(tmp_path / "last.ckpt", weights_only=False)["state_dict"]), result["weights"])


def test_fabric_sets_the_wrapper_up():
    fabric, model = lightning.Fabric(accelerator="cpu"), net()
    sparse = sparsify(model, torch.optim.AdamW(model.parameters()), config_of("rigl"))
    prepared, optimizer = fabric.setup(model, sparse)
    for step in range(STEPS):
        x, y = batch(step)
        optimizer.zero_grad()
        fabric.backward(torch.nn.functional.mse_loss(prepared(x), y))
        optimizer.step()
    assert_same(outcome(model, optimizer), alone(config_of("rigl"))[1])


def test_proxies_of_a_plain_optimizer_are_refused_unpruned():
    model = net()
    optimizer = torch.optim.Adam(model.parameters())
    with pytest.raises(ValueError, match="sparsify first, then setup"):
        sparsify(model, lightning.Fabric(accelerator="cpu").setup_optimizers(optimizer), 0.5)
    with pytest.raises(ValueError, match="sparsify in configure_optimizers"):
        sparsify(model, LightningOptimizer(optimizer), 0.5)
    assert_same(dict(model.state_dict()), dict(net().state_dict()))


def on_two_ranks(algorithm, folder):
    return broken_and_unbroken(lambda seed: module_of(config_of(algorithm), seed), folder, rank())


@pytest.mark.slow
@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_two_ranks_resume_and_match_one_process(algorithm, tmp_path):
    first, second = on_ranks(2, on_two_ranks, algorithm, tmp_path)
    assert_same(first, second)
    assert_resumes(first, algorithm)
    assert_matches(first[1], fit(module_of(config_of(algorithm)), 6)[1])
