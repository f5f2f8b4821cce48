"""torch.distributed.checkpoint, with sharded weights."""

import copy
import resource
import signal
from functools import partial

import pytest
import torch
from torch.distributed.checkpoint.state_dict import (
    StateDictOptions,
    get_state_dict,
    set_model_state_dict,
    set_optimizer_state_dict,
)

from regrow import stateful
from regrow.stateful import sparsify
from tests.helpers import assert_same
from tests.stacks.ranks import RanksFailed, on_ranks, rank
from tests.stacks.recipes import recipe
from tests.stacks.runs import (
    ALGORITHMS,
    FINAL_SPARSITY,
    alone,
    assert_changed,
    assert_matches,
    assert_sparse,
    config_of,
    net,
    outcome,
    shard,
    train,
)

pytestmark = pytest.mark.slow

OPTIMIZERS = {"torch Adam": torch.optim.Adam, "stateless": partial(torch.optim.SGD, lr=0.1), "our Adam": stateful.Adam}
MIDDLE = 4


def start(algorithm, name, seed=0, sharded=True):
    model = shard(net(seed)) if sharded else net(seed)
    return model, sparsify(model, OPTIMIZERS[name](model.parameters()), config_of(algorithm))


def saving_on_the_way(algorithm, name, folder):
    run = start(algorithm, name)
    train(*run, MIDDLE)
    run[1].zero_grad()  # without gradients or state, torch takes a step of its own
    recipe("Distributed checkpoints").save(*run, folder, MIDDLE)
    middle = outcome(*run)
    train(*run, start=MIDDLE)
    return middle, outcome(*run)


def resumed(algorithm, name, folder, sharded=True):
    run = start(algorithm, name, seed=7, sharded=sharded)
    step = recipe("Distributed checkpoints").resume(*run, folder)
    loaded = outcome(*run)
    train(*run, start=step)
    return loaded, outcome(*run)


@pytest.fixture(scope="module", params=[(a, name) for a in ALGORITHMS for name in OPTIMIZERS], ids=" ".join)
def saved(request, tmp_path_factory):
    """How to resume a run that two ranks saved, what they saved, and how their run ended."""
    arguments = (*request.param, tmp_path_factory.mktemp("checkpoints"))
    return arguments, *on_ranks(2, saving_on_the_way, *arguments)[0]


def test_saving_does_not_change_the_run(saved):
    (algorithm, name, _), middle, end = saved
    assert_matches(end, alone(config_of(algorithm), OPTIMIZERS[name])[1])
    assert_sparse(end, FINAL_SPARSITY[algorithm])
    assert_changed(middle["masks"], end["masks"])


def test_two_ranks_resume_bit_for_bit(saved):
    arguments, middle, end = saved
    assert_same(on_ranks(2, resumed, *arguments), [(middle, end)] * 2)


@pytest.mark.parametrize("size", [1, 3])
def test_another_number_of_ranks_resumes(saved, size):
    arguments, middle, end = saved
    for loaded, result in on_ranks(size, resumed, *arguments):
        assert_same(loaded, middle)
        assert_matches(result, end)


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
def test_a_process_without_a_group_resumes(saved):
    arguments, middle, end = saved
    loaded, result = resumed(*arguments, sharded=False)
    assert_same(loaded, middle)
    assert_matches(result, end)


def through_a_copy(name, options):
    unbroken, other = start("rigl", name), start("rigl", name, seed=7)
    train(*unbroken, MIDDLE)
    weights, state = copy.deepcopy(get_state_dict(*unbroken, options=options))
    set_model_state_dict(other[0], weights, options=options)
    set_optimizer_state_dict(*other, state, options=options)
    for run in (unbroken, other):
        train(*run, start=MIDDLE)
    return outcome(*unbroken), outcome(*other)


OPTIONS = {
    "sharded": StateDictOptions(),
    "full": StateDictOptions(full_state_dict=True),
    "from rank 0": StateDictOptions(full_state_dict=True, cpu_offload=True, broadcast_from_rank0=True),
}


@pytest.mark.parametrize("options", OPTIONS)
@pytest.mark.parametrize("name", OPTIMIZERS)
def test_a_copied_dict_resumes_bit_for_bit(name, options):
    for unbroken, other in on_ranks(2, through_a_copy, name, OPTIONS[options]):
        assert_same(other, unbroken)


def flattened(name):
    options = StateDictOptions(flatten_optimizer_state_dict=True)
    source, run = start("rigl", name), start("rigl", name, seed=7)
    train(*source, MIDDLE)
    train(*run, 1)
    before, state = outcome(*run), get_state_dict(*source, options=options)[1]
    with pytest.raises(ValueError, match="flatten_optimizer_state_dict"):
        set_optimizer_state_dict(*run, state, options=options)
    return before, outcome(*run)


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_a_flattened_dict_is_refused_and_changes_nothing(name):
    for before, after in on_ranks(2, flattened, name):
        assert_same(before, after)


def with_weights_alone():
    source, run = start("rigl", "our Adam"), start("rigl", "our Adam", seed=7)
    run[0].load_state_dict(source[0].state_dict())
    with pytest.raises(RuntimeError, match="not zero where its mask prunes"):
        train(*run, 1)
    return outcome(*source)["weights"], outcome(*run)["weights"]


def test_weights_without_their_masks_are_refused_on_every_rank():
    for source, kept in on_ranks(2, with_weights_alone):
        assert_same(source, kept)


def dying_while_it_writes(victim, folder):
    checkpoints = recipe("Distributed checkpoints")
    run = start("rigl", "torch Adam")
    train(*run, MIDDLE)
    checkpoints.save(*run, folder, MIDDLE)
    train(*run, 10, MIDDLE)
    if rank() == victim:  # the system ends it once a file reaches this size
        signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        resource.setrlimit(resource.RLIMIT_FSIZE, (10_000, 10_000))
    checkpoints.save(*run, folder, 10)


@pytest.mark.parametrize("victim", [0, 1])
def test_the_last_checkpoint_stays_whole_when_a_rank_dies(victim, tmp_path):
    with pytest.raises(RanksFailed) as failure:
        on_ranks(2, dying_while_it_writes, victim, tmp_path)
    assert failure.value.exit_codes[victim] == -signal.SIGXFSZ
    assert (tmp_path / "10" / f"__{victim}_0.distcp").stat().st_size == 10_000
    loaded, result = on_ranks(2, resumed, "rigl", "torch Adam", tmp_path)[0]
    assert loaded["step"] == MIDDLE
    assert_matches(result, alone(config_of("rigl"), torch.optim.Adam)[1])


def saving_over_checkpoints(folder):
    checkpoints = recipe("Distributed checkpoints")
    run = start("rigl", "torch Adam")
    assert checkpoints.resume(*run, folder / "none") == 0
    train(*run, 1)
    checkpoints.save(*run, folder, 1)
    with pytest.raises(torch.distributed.checkpoint.CheckpointException, match="already exists"):
        checkpoints.save(*run, folder, 1)
    (folder / "10").mkdir(exist_ok=True)
    (folder / "10" / f"__{rank()}_0.distcp").write_bytes(b"cut short")
    checkpoints.save(*run, folder, 10)
    return checkpoints.resume(*run, folder)


def test_only_an_unfinished_checkpoint_is_written_over(tmp_path):
    assert on_ranks(2, saving_over_checkpoints, tmp_path) == [10, 10]
