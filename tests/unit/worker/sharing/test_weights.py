import ctypes.util
import os
import subprocess
import sys
import textwrap

import pytest

import stoker
from support.scenarios import scenario_runner

HELPERS = """
    import ctypes, gc, mmap, os, pickle, resource, signal, threading, time, warnings
    from stoker.worker.heap import separate_mappings
    from stoker.worker.sharing.weights import share_weights

    warnings.simplefilter("ignore")
    libc = ctypes.CDLL(None)
    MB = 1 << 20

    def begin_load():
        global loading
        loading = separate_mappings()
        loading.__enter__()

    def share():
        loading.__exit__(None, None, None)
        os.makedirs("weights", exist_ok=True)
        return share_weights(os.path.abspath("weights"))

    def address(data):
        return data.data_ptr() if hasattr(data, "data_ptr") else data.ctypes.data

    def mappings():
        with open("/proc/self/maps") as maps:
            spans = [line.split()[0].split("-") for line in maps if os.path.abspath("weights") + "/" in line]
        return [range(int(start, 16), int(end, 16)) for start, end in spans]

    def is_mapped(data):
        return any(address(data) + mmap.PAGESIZE in span for span in mappings())

    def megabytes(name):
        with open("/proc/self/status") as status:
            return next(int(line.split()[1]) >> 10 for line in status if line.startswith(name))
"""
PREAMBLE = f"""{HELPERS}
    begin_load()
    import numpy, torch
    from torch import nn

    def network():
        return nn.Sequential(nn.Linear(600, 600), nn.ReLU(), nn.Linear(600, 600)).eval()
"""


@pytest.fixture(scope="module")
def runner():
    with scenario_runner(PREAMBLE) as run:
        yield run


@pytest.fixture
def check(runner, tmp_path):
    return lambda source: runner(f"begin_load()\n{textwrap.dedent(source)}", tmp_path)


@pytest.fixture
def check_without_torch(tmp_path):
    def run(source, **environment):
        script = "\n".join([textwrap.dedent(HELPERS), "begin_load()", textwrap.dedent(source)])
        subprocess.run([sys.executable, "-c", script], check=True, cwd=tmp_path, env={**os.environ, **environment})

    return run


def test_what_a_template_has_frozen_is_left_untouched(check):
    check("""
        from stoker.worker.sharing.blocks import find_blocks
        inherited = torch.rand(600, 600)
        gc.freeze()
        count = gc.get_freeze_count()
        own = torch.rand(600, 600)
        assert [block.address for block in find_blocks(1 << 20, count)] == [own.data_ptr()]
    """)


def test_weights_are_found_wherever_they_are_kept_and_answer_the_same(check):
    check("""
        model = network()
        model.register_buffer("table", torch.rand(600, 600).bfloat16())
        torch.save({"w": torch.rand(600, 600)}, "model.pt")
        loaded = torch.load("model.pt")
        closure = (lambda hidden: lambda: hidden)(torch.rand(600, 600))
        with torch.inference_mode():
            inferred = torch.rand(600, 600)
        class Custom(nn.Parameter): pass
        custom = Custom(torch.rand(600, 600))
        gc.freeze()
        x = torch.rand(4, 600)
        def answers():
            with torch.no_grad():
                return [t.tolist() for t in (model(x), model.table, loaded["w"], closure(), inferred)]
        before = answers()

        shared, notice = share()
        assert notice is None, notice
        for tensor in (model[0].weight, model[2].weight, model.table, loaded["w"], closure(), inferred, custom):
            assert is_mapped(tensor)
        assert answers() == before
        assert sorted(os.listdir("weights")) == shared.files
        assert {os.stat(f"weights/{name}").st_mode & 0o777 for name in shared.files} == {0o400}
    """)


@pytest.mark.parametrize("make", ["script(model)", "trace(model, x)", "freeze(torch.jit.script(model))"])
def test_torchscript_weights_are_shared(check, make):
    check(f"""
        model, x = network(), torch.rand(4, 600)
        torch.jit.{make}.save("model.pt")
        del model
        scripted = torch.jit.load("model.pt")
        before = [scripted(x).tolist() for _ in range(3)]
        shared, notice = share()
        assert (len(shared.files), notice) == (2, None), (shared, notice)
        assert [scripted(x).tolist() for _ in range(3)] == before
    """)


def test_ties_and_views_stay_tied_and_writes_stay_private(check):
    check("""
        weight = torch.zeros(600, 600)
        row, alias, twin = weight[7], weight.detach(), torch.zeros(600, 600)
        shared, _ = share()
        assert len(shared.files) == 1 and all(map(is_mapped, (weight, row, alias, twin)))
        row += 1
        assert weight.sum() == alias[7].sum() == 600
        assert twin.sum() == 0
        assert not any(open(f"weights/{shared.files[0]}", "rb").read())
    """)


def test_resizing_training_saving_and_shared_memory_still_work(check):
    check("""
        model, growing, sent = network(), torch.ones(400_000), torch.ones(400_001)
        share()
        assert all(map(is_mapped, (model[0].weight, growing, sent)))
        assert growing.resize_(800_000)[:400_000].sum() == 400_000
        assert not sent.is_shared() and sent.share_memory_().is_shared() and not is_mapped(sent)
        before = model[0].weight.tolist()
        model(torch.rand(4, 600)).sum().backward()
        model[0].weight.data -= model[0].weight.grad
        assert model[0].weight.tolist() != before
        torch.save(model.state_dict(), "tuned.pt")
        assert torch.equal(torch.load("tuned.pt")["0.weight"], model[0].weight)

        del model
        gc.collect()
        assert mappings() == []
    """)


@pytest.mark.parametrize(
    "pointer",
    [
        "tensor.numpy()",
        "memoryview(tensor.numpy())",
        "numpy.from_dlpack(tensor)",
        "ctypes.cast(tensor.data_ptr(), ctypes.POINTER(ctypes.c_float))",
        "(ctypes.c_float * 400_000).from_address(tensor.data_ptr())",
    ],
)
def test_whatever_points_into_a_tensor_still_does(check, pointer):
    check(f"""
        tensor = torch.ones(400_000)
        before, pointer = tensor.data_ptr(), {pointer}
        share()
        assert is_mapped(tensor) and tensor.data_ptr() == before
        for index in (0, 200_000, 399_999):
            tensor[index] = 2
            assert pointer[index] == 2
            pointer[index] = 3
            assert tensor[index] == 3
    """)


def test_arrays_are_shared_in_a_process_without_torch(check_without_torch):
    check_without_torch("""
        import sys, numpy
        def new():
            return numpy.random.rand(600, 1000)
        class Hooked(numpy.ndarray):
            base = nbytes = flags = __array_interface__ = property(lambda self: os._exit(1))
        class Slotted:
            __slots__ = ("array",)
        slotted, nested, hooked = Slotted(), {"a": {"b": (new(),)}}, new().view(Hooked)
        slotted.array = new()
        numpy.save("saved.npy", new())
        listed = [numpy.load("saved.npy"), new()[:, ::2], numpy.asfortranarray(new())]
        listed += [pickle.loads(pickle.dumps(new(), protocol)) for protocol in (2, 4, 5)]
        def arrays():
            return [slotted.array, nested["a"]["b"][0], numpy.asarray(hooked), *listed]
        before = [(address(array), hash(array.tobytes())) for array in arrays()]
        shared, notice = share()
        assert notice is None and len(shared.files) == 9 and all(map(is_mapped, arrays()))
        assert [(address(array), hash(array.tobytes())) for array in arrays()] == before
        assert "torch" not in sys.modules
    """)


def test_an_array_can_shrink_grow_and_go_and_new_memory_is_zero(check):
    check("""
        grown, shrunk, dropped = (numpy.full(MB, 7.0) for _ in range(3))
        share()
        assert len(mappings()) == 3
        grown.resize(4 * MB)
        shrunk.resize(MB // 2)
        assert is_mapped(shrunk) and shrunk.sum() == 7 * MB // 2
        shrunk.resize(2 * MB)
        del dropped
        assert mappings() == []
        assert (grown.sum(), shrunk.sum()) == (7 * MB, 7 * MB // 2)
        assert not any(array.any() for array in [numpy.zeros(MB) for _ in range(8)])
    """)


@pytest.mark.parametrize("library", ["jemalloc", "tcmalloc_minimal", "mimalloc"])
def test_the_memory_of_another_allocator_is_left_alone(check_without_torch, library):
    if not (found := ctypes.util.find_library(library)):
        pytest.skip(f"lib{library} is not installed")
    source = """
        import numpy
        array = numpy.ones(5 * MB)
        shared, notice = share()
        assert shared is None and mappings() == [] and "does not use glibc's malloc" in notice.text, notice
    """
    check_without_torch(source, LD_PRELOAD=found)


@pytest.mark.skipif(not os.path.exists("/usr/bin/python3"), reason="the distribution's Python is not installed")
def test_the_allocator_is_recognised_in_the_distributions_python():
    source = "from stoker.worker.sharing import pages; print(pages._malloc_is_glibcs())"
    environment = {"PYTHONPATH": os.path.dirname(stoker.__path__[0])}
    assert subprocess.check_output(["/usr/bin/python3", "-B", "-c", source], env=environment, text=True) == "True\n"


def test_blocks_in_the_heap_are_left_alone_and_the_operator_hears_of_it(check_without_torch):
    source = """
        import numpy
        arrays = [numpy.ones(MB) for _ in range(5)]
        shared, notice = share()
        assert shared is None and mappings() == [] and "MALLOC_MMAP_THRESHOLD_" in notice.text, notice
    """
    check_without_torch(source, MALLOC_MMAP_THRESHOLD_=str(32 << 20))


def test_tuning_that_leaves_the_thresholds_alone_does_not_prevent_sharing(check_without_torch):
    source = """
        import numpy
        numpy.ones(2 * MB)  # freeing this would raise glibc's own threshold
        array = numpy.ones(MB)
        assert share()[1] is None and is_mapped(array)
    """
    check_without_torch(source, GLIBC_TUNABLES="glibc.malloc.arena_max=2")


def test_memory_that_is_mapped_or_shared_already_stays_connected(check):
    check("""
        from multiprocessing import shared_memory
        segment = shared_memory.SharedMemory(create=True, size=4 * MB)
        segment.unlink()
        private = mmap.mmap(-1, 4 * MB, flags=mmap.MAP_PRIVATE)
        arrays = [numpy.frombuffer(buffer, "uint8") for buffer in (segment.buf, mmap.mmap(-1, 4 * MB), private)]
        arrays += [numpy.memmap("raw", "uint8", "w+", shape=4 * MB), numpy.memmap("raw", "uint8", "c")]
        for array in arrays:
            array[:] = 1
        assert share() == (None, None)
        if not (pid := os.fork()):
            for array in arrays:
                array[MB] = 2
            os._exit(0)
        os.waitpid(pid, 0)
        assert [array[MB] for array in arrays] == [2, 2, 1, 2, 1]
        private.madvise(mmap.MADV_DONTNEED)
        assert not arrays[2].any()
    """)


@pytest.mark.parametrize("mark", ["libc.mlock(page, 1)", "libc.madvise(page, 1, mmap.MADV_DONTFORK)"])
def test_locked_or_marked_memory_is_left_alone(check, mark):
    check(f"""
        marked, plain = torch.ones(10 * MB), torch.ones(MB)
        page = ctypes.c_void_p((address(marked) + MB) // mmap.PAGESIZE * mmap.PAGESIZE)
        assert {mark} == 0
        _, notice = share()
        assert is_mapped(plain) and not is_mapped(marked) and "locked" in notice.text
    """)


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can make a device file")
def test_nothing_is_touched_while_a_device_could_have_pinned_it(check):
    check("""
        import stat
        os.mknod("accelerator", stat.S_IFCHR, os.makedev(60, 0))  # a number that is reserved for local use
        device, weight = os.open("accelerator", os.O_PATH), torch.ones(10 * MB)
        shared, notice = share()
        assert shared is None and "accelerator, which may have pinned them" in notice.text
    """)


def test_memory_that_was_never_touched_still_costs_nothing(check):
    check("""
        untouched = numpy.zeros(10 * MB), torch.empty(10 * MB)
        assert share() == (None, None) and os.listdir("weights") == []
    """)


def test_forked_children_and_deleted_files_change_nothing(check):
    check("""
        weight = torch.ones(MB).numpy()
        shared, _ = share()
        os.unlink(f"weights/{shared.files[0]}")
        if not (pid := os.fork()):
            weight += 1
            os._exit(int(weight.sum() != 2 * MB))
        assert os.waitpid(pid, 0)[1] == 0 and weight.sum() == MB
    """)


@pytest.mark.parametrize("damage", ["file.truncate(MB)", "file.seek(20 * MB), file.write(b'x')"])
def test_a_damaged_file_is_not_mapped(check, damage):
    check(f"""
        weight = torch.ones(10 * MB)
        path = "weights/" + share()[0].files[0]
        weight = torch.ones(10 * MB)
        os.chmod(path, 0o600)
        with open(path, "r+b") as file:
            {damage}
        shared, notice = share()
        assert shared is None and "no longer matched" in notice.text and weight.sum() == 10 * MB
    """)


def test_unusual_tensors_are_left_working(check):
    check("""
        array = numpy.ones(400_000, "float32")
        array.tofile("raw")
        borrowed, on_file = torch.from_numpy(array), torch.from_file("raw", size=400_000, dtype=torch.float32)
        in_shm, meta = torch.ones(400_000).share_memory_(), torch.empty(400_000, device="meta")
        sparse, opaque = torch.ones(600, 600).to_sparse(), torch.ones(600, 600).to_mkldnn()
        quantized = torch.quantize_per_tensor(torch.ones(400_000), 0.5, 0, torch.qint8)
        lazy, nested = nn.LazyLinear(4), torch.nested.nested_tensor([torch.ones(50_000), torch.ones(40_000)])
        plain = torch.ones(400_000)
        assert share()[1] is None
        assert is_mapped(plain) and is_mapped(borrowed) and not any(map(is_mapped, (on_file, in_shm)))
        array[200_000] = 2
        assert borrowed[200_000] == 2 and in_shm.is_shared()
        assert sparse.to_dense().sum() == opaque.to_dense().sum() == 360_000
        assert quantized.dequantize().sum() == 400_000 and nested.unbind()[1].sum() == 40_000
    """)


def test_memory_is_freed_as_it_goes(check):
    check("""
        weights = [torch.full((1 << 20,), float(n)) for n in range(64)]
        open("/proc/self/clear_refs", "w").write("5")
        anonymous, peak = megabytes("RssAnon"), megabytes("VmHWM")
        share()
        assert anonymous - megabytes("RssAnon") > 200
        assert megabytes("VmHWM") - peak < 128
    """)


def test_thousands_of_tensors_need_no_descriptors(check):
    check("""
        resource.setrlimit(resource.RLIMIT_NOFILE, (64, 64))
        weights = [torch.full((1 << 14,), float(n % 100)) for n in range(2000)]  # some will lie in the heap
        shared, notice = share()
        assert (len(shared.files), notice) == (100, None) and len(mappings()) > 1000
    """)


def test_workers_that_write_at_once_map_the_same_files(check):
    check("""
        torch.set_num_threads(1)
        weights = [torch.full((1 << 18,), float(n)) for n in range(30)]
        children = []
        for _ in range(3):
            if not (pid := os.fork()):
                shared, notice = share()
                mapped = {line.split()[4] for line in open("/proc/self/maps") if os.path.abspath("weights/") in line}
                os._exit(mapped != {str(os.stat(f"weights/{name}").st_ino) for name in shared.files})
            children.append(pid)
        assert [os.waitpid(pid, 0)[1] for pid in children] == [0, 0, 0]
        assert len(os.listdir("weights")) == 30
    """)


def test_a_disk_that_takes_no_more_gives_a_notice_and_no_partial_file(check):
    check("""
        weight = torch.ones(1 << 20)
        resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 20, 1 << 20))
        shared, notice = share()
        assert shared is None and "File too large" in notice.text and "Set TEMP" in notice.text
        assert os.listdir("weights") == [] and weight.sum() == 1 << 20
    """)


@pytest.mark.parametrize("pause", [0, 0.0002, 0.02])
@pytest.mark.parametrize("write", ["counts[count % 64 :: 64] += 1", "counts[count * 4099 % len(counts)] += 1"])
def test_no_write_of_a_thread_is_lost(check, write, pause):
    check(f"""
        counts, expected, stop = numpy.ones(2 * MB), numpy.ones(2 * MB), threading.Event()
        def add(counts, count):
            {write}
        def work():
            global writes
            writes = 0
            while not stop.wait({pause}):
                add(counts, writes)
                writes += 1
        thread = threading.Thread(target=work)
        thread.start()
        share()
        stop.set()
        thread.join()
        for count in range(writes):
            add(expected, count)
        assert writes and (counts == expected).all()
    """)


def test_a_thread_may_free_a_block_meanwhile(check):
    check("""
        tensors, stop = [torch.ones(4 * MB) for _ in range(4)], threading.Event()
        def work():
            while not stop.wait(0.01):
                tensors.append(tensors.pop(0))
                tensors[-1].resize_(len(tensors[-1]) + 4096).fill_(1)
        thread = threading.Thread(target=work)
        thread.start()
        share()
        stop.set()
        thread.join()
        assert all(tensor.eq(1).all() for tensor in tensors)
    """)


def test_weights_are_left_alone_while_a_thread_is_in_native_code(check):
    check("""
        weight, lock = torch.ones(MB), ctypes.c_int()
        libc.pthread_spin_init(ctypes.byref(lock), 0), libc.pthread_spin_lock(ctypes.byref(lock))
        threading.Thread(target=libc.pthread_spin_lock, args=[ctypes.byref(lock)], daemon=True).start()
        shared, notice = share()
        assert shared is None and "a thread kept running" in notice.text and os.listdir("weights") == []
    """)


def test_threads_that_sleep_or_poll_do_not_prevent_sharing(check):
    check("""
        model = network()
        def poll():
            while True:
                time.sleep(0.01)
        for target in (poll, threading.Event().wait):
            threading.Thread(target=target, daemon=True).start()
        assert share()[1] is None and is_mapped(model[0].weight)
    """)


def test_without_torch_and_numpy_nothing_happens(check_without_torch):
    check_without_torch("""
        import sys
        assert share_weights("nowhere", "There is no disk.") == (None, None)
        assert not {"torch", "numpy"} & set(sys.modules)
    """)
