"""The operators of sparse layers: bad input, and how the compiled kernels live in a process."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch.autograd import forward_ad

import regrow.pure
from regrow.pure import SparseLayout, sparse_conv2d, sparse_layout, sparse_linear

POSITIONS = torch.arange(0, 96, 2)[torch.arange(48) % 7 != 0]  # of 8 by 12
PRODUCTS = {
    "one row": lambda values, layout: sparse_linear(torch.ones(1, 12), values, layout),
    "few rows": lambda values, layout: sparse_linear(torch.ones(5, 12), values, layout),
    "batch": lambda values, layout: sparse_linear(torch.ones(70, 12), values, layout),
    "one row, transposed": lambda values, layout: sparse_linear(torch.ones(1, 8), values, layout, transposed=True),
    "few rows, transposed": lambda values, layout: sparse_linear(torch.ones(5, 8), values, layout, transposed=True),
    "convolution": lambda values, layout: sparse_conv2d(torch.ones(2, 3, 5, 5), values, layout, 2),
}


@pytest.fixture(params=["compiled", "portable"])
def kernels(request, monkeypatch):
    if request.param == "compiled":
        pytest.importorskip("numba")
    monkeypatch.setenv("REGROW_KERNELS", request.param)


def weights():
    return torch.ones(len(POSITIONS), requires_grad=True), sparse_layout(POSITIONS, 8, 12)


@pytest.mark.parametrize("product", PRODUCTS.values(), ids=PRODUCTS)
def test_any_changed_index_is_refused(kernels, product):
    for name in SparseLayout._fields:
        for index, change in [(0, -1), (3, 1), (3, 2**30), (5, -(2**30)), (-1, 1)]:
            values, layout = weights()
            product(values, layout)  # a layout that has passed once is checked again after a write
            getattr(layout, name)[index] += change
            with pytest.raises(ValueError, match="layout is corrupt"):
                product(values, layout)


@pytest.mark.parametrize("name", SparseLayout._fields)
def test_indices_of_another_size_or_kind_are_refused(kernels, name):
    values, layout = weights()
    indices = getattr(layout, name)
    for wrong in (indices[:-1], indices[:0], indices.float(), indices.short(), indices[None], indices.to("meta")):
        with pytest.raises(ValueError, match="layout"):
            PRODUCTS["batch"](values, layout._replace(**{name: wrong}))


@pytest.mark.parametrize("positions", [[3, 1], [1, 1], [5, 96], [-1, 2]])
def test_positions_that_fall_repeat_or_lie_outside_are_refused(kernels, positions):
    with pytest.raises(ValueError, match="layout is corrupt"):
        PRODUCTS["batch"](torch.ones(2), sparse_layout(torch.tensor(positions), 8, 12))


@pytest.mark.parametrize("product", PRODUCTS.values(), ids=PRODUCTS)
def test_compiled_kernels_refuse_a_write_that_torch_does_not_count(monkeypatch, product):
    pytest.importorskip("numba")
    monkeypatch.setenv("REGROW_KERNELS", "compiled")
    for name in ("row_starts", "columns"):
        for value in (2**30, -1):
            values, layout = weights()
            out = product(values, layout)
            getattr(layout, name).data[4] = value
            with pytest.raises(ValueError, match="layout is corrupt"):
                product(values, layout)
            with pytest.raises(ValueError, match="layout is corrupt"):
                out.sum().backward()


def test_tensors_that_were_swapped_before_the_backward_pass_are_refused(kernels):
    for swap in (lambda tensor: tensor[:2], lambda tensor: tensor.half()):
        for which in range(3):
            values, layout = weights()
            x = torch.ones(70, 12, requires_grad=True)
            out, swapped = sparse_linear(x, values, layout), (x, values, layout.columns)[which]
            swapped.data = swap(swapped.data) if which < 2 else swapped.data[:2]
            with pytest.raises(ValueError, match="layout is corrupt|changed"):
                out.sum().backward()


@pytest.mark.parametrize(
    ("shape", "options", "message"),
    [
        ((2, 4, 5, 5), {}, "4 channels, but the weight has 3 for a kernel of 2 by 2"),
        ((5, 5), {}, "must be \\(channels, height, width\\)"),
        ((2, 3, 1, 5), {}, "smaller than the kernel"),
        ((2, 3, 5, 5), {"stride": 0}, "stride is 0"),
        ((2, 3, 5, 5), {"padding": (1, -1)}, "padding is \\(1, -1\\)"),
        ((2, 3, 5, 5), {"padding": "full"}, "padding is 'full'"),
        ((2, 3, 5, 5), {"padding": "same", "stride": 2}, "needs a stride of 1"),
        ((2, 3, 5, 5), {"bias": torch.ones(3)}, "the layout has 8 outputs"),
    ],
)
def test_a_convolution_names_what_does_not_fit(shape, options, message):
    with pytest.raises(ValueError, match=message):
        sparse_conv2d(torch.ones(shape), *weights(), 2, **options)


@pytest.mark.parametrize("form", [torch.contiguous_format, torch.channels_last])
def test_a_convolution_keeps_the_memory_format_and_matches_its_fake(kernels, form):
    values, layout = weights()
    x = torch.randn(2, 3, 5, 5).contiguous(memory_format=form).requires_grad_()
    assert sparse_conv2d(x, values, layout, 2).is_contiguous(memory_format=form)
    arguments = (x, values, None, list(layout), False, [2, 1, 1, 0, 0] * 2)
    torch.library.opcheck(torch.ops.regrow.sparse_linear, arguments, test_utils=["test_schema", "test_faketensor"])


IMAGES = {
    "one from NumPy": lambda: torch.ones(5, 6, 3).permute(2, 0, 1)[None],
    "unbatched": lambda: torch.ones(5, 6, 3).permute(2, 0, 1),
    "a batch from NumPy": lambda: torch.ones(1, 5, 6, 3).permute(0, 3, 1, 2),
    "every other channel": lambda: torch.ones(2, 5, 6, 6).permute(0, 3, 1, 2)[:, ::2],
    "turned": lambda: torch.ones(2, 5, 6, 3).permute(0, 3, 2, 1),
    "grey as colour": lambda: torch.ones(2, 1, 5, 6).expand(-1, 3, -1, -1),
}


@pytest.mark.parametrize("images", IMAGES.values(), ids=IMAGES)
def test_a_convolutions_output_has_the_strides_of_torchs(kernels, images):
    expected = torch.conv2d(images(), torch.ones(8, 3, 2, 2))
    assert sparse_conv2d(images(), *weights(), 2).stride()[-3:] == expected.stride()[-3:]


def dense(values):
    return torch.zeros(96).scatter(0, POSITIONS, values).view(8, 12)


@pytest.mark.parametrize(("stride", "dilation", "size"), [(2, 1, 5), (3, 1, 7), (3, 2, 8), (1, 3, 4)])
def test_a_pixel_that_no_window_covers_reaches_no_gradient(kernels, stride, dilation, size):
    x, (values, layout) = torch.randn(2, 3, size, size, requires_grad=True), weights()
    out = torch.conv2d(x, dense(values).view(8, 3, 2, 2), None, stride, 0, dilation)
    expected = torch.autograd.grad(out.sum(), [x, values])
    (covered,) = torch.autograd.grad(torch.conv2d(x, torch.ones(1, 3, 2, 2), None, stride, 0, dilation).sum(), x)
    x = x.detach().masked_fill(covered == 0, torch.nan).requires_grad_()
    assert x.isnan().any()
    found = sparse_conv2d(x, values, layout, 2, None, stride, 0, dilation)
    torch.testing.assert_close((found, torch.autograd.grad(found.sum(), [x, values])), (out, expected))


def test_forward_mode_derivatives_are_the_dense_layers():
    layout = weights()[1]

    def sparse(x, values, bias):
        images = sparse_conv2d(x, values, layout, 2, bias, stride=(1, 2), padding=(1, 0))
        return sparse_linear(sparse_linear(images.flatten()[:12], values, layout, bias), values, layout, **back)

    def ordinary(x, values, bias):
        images = torch.conv2d(x, dense(values).view(8, 3, 2, 2), bias, (1, 2), (1, 0))
        return (dense(values) @ images.flatten()[:12] + bias) @ dense(values)

    back, inputs = {"transposed": True}, (torch.randn(3, 3, 4), torch.randn(len(POSITIONS)), torch.randn(8))
    torch.testing.assert_close(*(torch.func.jacfwd(one, (0, 1, 2))(*inputs) for one in (sparse, ordinary)))
    torch.testing.assert_close(*(torch.func.hessian(one, 1)(*inputs) for one in (sparse, ordinary)))
    with forward_ad.dual_level():
        duals = *inputs[:2], forward_ad.make_dual(inputs[2], torch.ones(8))
        torch.testing.assert_close(*(forward_ad.unpack_dual(one(*duals)).tangent for one in (sparse, ordinary)))


def test_forward_mode_over_the_backward_pass_alone_is_refused():
    out = PRODUCTS["one row"](*weights())
    with forward_ad.dual_level(), pytest.raises(NotImplementedError, match="forward pass in that mode too"):
        out.backward(forward_ad.make_dual(torch.ones(1, 8), torch.ones(1, 8)))


@pytest.mark.parametrize("rows", [1, 70])
def test_every_tensor_around_a_product_can_grow_afterwards(kernels, rows):
    x, bias, grad = torch.ones(rows, 12, requires_grad=True), torch.ones(8, requires_grad=True), torch.ones(rows, 8)
    values, layout = weights()
    out = sparse_linear(x, values, layout, bias)
    for tensor in (x, values, bias, out, grad, *torch.autograd.grad(out, [x, values, bias], grad)):
        assert tensor.untyped_storage().resizable()


def test_a_product_reads_lazy_tensors_by_their_values(kernels):
    x, (values, layout) = torch.randn(70, 12), weights()
    out = sparse_linear(torch._neg_view(x), values, layout)
    torch.testing.assert_close(out, -x @ dense(values).T)
    assert not torch.autograd.grad(out.sgn().sum(), values)[0].any()


def test_a_second_derivative_is_refused_and_not_taken_as_zero(kernels):
    x = torch.ones(3, 12, requires_grad=True)
    (grad,) = torch.autograd.grad(sparse_linear(x, *weights()).sum(), x, create_graph=True)
    with pytest.raises(RuntimeError, match="sparse_linear_backward"):
        grad.square().sum().backward()


def test_inference_mode(kernels):
    with torch.inference_mode():
        assert PRODUCTS["batch"](*weights()).sum() == 70 * len(POSITIONS)


def test_a_layer_too_large_for_a_tile_takes_the_portable_kernels(monkeypatch):
    layers = pytest.importorskip("regrow.pure.kernels.compiled.layers", exc_type=ImportError)
    monkeypatch.setattr(layers, "_LARGEST_TILE", 100)
    monkeypatch.setattr(layers, "_make_plan", layers._make_plan.__wrapped__)
    monkeypatch.delattr(layers, "run_pass")
    values, layout = weights()
    PRODUCTS["convolution"](values, layout).sum().backward()
    assert values.grad.tolist() == [2 * 4 * 4] * len(POSITIONS)


def test_an_unknown_kind_of_kernels_is_refused(monkeypatch):
    monkeypatch.setenv("REGROW_KERNELS", "fast")
    with pytest.raises(ValueError, match="REGROW_KERNELS is 'fast'"):
        PRODUCTS["batch"](*weights())


PROGRAM = """
import sys, torch
{before}
from regrow.pure import sparse_layout, sparse_linear
def product():
    layout = sparse_layout(torch.arange(0, 400_000, 4), 1000, 400)
    return int(sparse_linear(torch.ones(1, 400), torch.ones(100_000), layout).sum())
print(product())
{after}
"""
CACHE_HITS = "from regrow.pure.kernels.compiled.few_rows import _gather_rows as k; print(len(k.stats.cache_hits))"


def output_of(before="", after="", **environment):
    inherited = {key: value for key, value in os.environ.items() if not key.startswith(("NUMBA_", "REGROW_"))}
    command = [sys.executable, "-c", PROGRAM.format(before=before, after=after)]
    done = subprocess.run(command, env=inherited | environment, capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stderr
    return done.stdout.split()


@pytest.mark.slow
def test_without_numba_or_with_portable_kernels_it_is_never_imported():
    assert output_of(after="print('numba' in sys.modules)", REGROW_KERNELS="portable") == ["100000", "False"]
    assert output_of(before="sys.modules.update(numba=None, numpy=None)") == ["100000"]


@pytest.mark.slow
def test_a_read_only_install_caches_in_the_home_folder_or_not_at_all(tmp_path):
    pytest.importorskip("numba")
    package = tmp_path / "site" / "regrow" / "pure"
    shutil.copytree(Path(regrow.pure.__file__).parent, package, ignore=shutil.ignore_patterns("__pycache__"))
    shutil.copy(regrow.__file__, package.parent)  # without it the installed package would be imported
    (package / "kernels" / "compiled" / "__pycache__").touch()  # a file in the way stops root too
    (tmp_path / "file").touch()

    def with_home(home):
        folders = {"HOME": str(home), "XDG_CACHE_HOME": str(home / "cache"), "PYTHONPATH": str(tmp_path / "site")}
        return output_of(after=CACHE_HITS, **folders)

    assert [with_home(tmp_path / "home") for _ in range(2)] == [["100000", "0"], ["100000", "1"]]
    assert with_home(tmp_path / "file") == ["100000", "0"]


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="it forks, and reads /proc")
def test_kernels_run_on_torchs_threads_and_in_forked_workers():
    pytest.importorskip("numba")
    before = """
import os, re
torch.set_num_threads(3)
torch.ones(1 << 20).exp()
def pools():
    runtimes = re.findall(r'\\S*/lib(?:[gi]?omp|tbb)\\S*', open('/proc/self/maps').read())
    return len(os.listdir('/proc/self/task')), set(runtimes)
earlier = pools()
"""
    after = """
print(torch.get_num_threads(), pools() == earlier)
workers = {'num_workers': 2, 'multiprocessing_context': 'fork', 'timeout': 300}
print(*torch.utils.data.DataLoader(range(2), collate_fn=lambda _: product(), **workers))
"""
    assert output_of(before, after, OPENBLAS_NUM_THREADS="1") == ["100000", "3", "True", "100000", "100000"]
