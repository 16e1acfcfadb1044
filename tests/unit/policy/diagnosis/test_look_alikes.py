"""For every rule, the nearest failure with another cause. A wrong cause is worse than none."""

from dataclasses import replace

import pytest

from stoker.domain.incident import Evidence, Fault, Kind, MemoryFigures, Phase
from stoker.policy.diagnosis import diagnose, observed
from stoker.policy.diagnosis.matcher import RULES
from stoker.wire.reports import Holder
from support.mistakes import BASE, Model, recorded, serving

STATE = "save(nn.Linear(2, 2).state_dict())"
LOAD = "torch.load('model.pt')"
PLAIN = BASE + "class H(BaseHandler): pass"
AUTO = "from transformers import AutoConfig, AutoModel\n"
JSON = {"media_type": "application/json"}
OPEN_IMAGE = "from PIL import Image\nImage.open(io.BytesIO({}))"


def error(text, type="RuntimeError"):
    return recorded(type, text)


def quoted(text):
    """A client sends the words of an error, and the handler's own error quotes them."""
    return serving("float(row['body'])", text.encode(), media_type="text/plain")


# Each row has the rules that must keep quiet, the model, and the rule that fits instead, if any does.
# fmt: off
EXCEPTIONS = [
    # Weights
    ("git_lfs_pointer", Model("spare = 'spare.pt'\npickle.loads(b'junk')", "write('spare.pt', LFS)"), None),
    ("web_page_as_weights", Model("json.load(open('labels.json'))", "write('labels.json', '<html>')"), None),
    ("not_weights", Model("load_file('m.safetensors')", "torch.save([1], 'm.safetensors')"), "wrong_reader"),
    ("wrong_reader", Model(LOAD, "save([1], pickle_protocol=4)"), "weights_only"),
    ("weights_only", Model(LOAD, "write('model.pt', 'Access denied')"), None),
    ("class_saved_from_script script_class_in_doubt", Model("pickle.loads(b'cnet\\nNet\\n.')", "write('net.py')"),
     "own_module_lacks_name"),
    ("pickle_needs_training_code", "pickle.loads(b'cnumpy.gone\\nf\\n.')", "name_removed_from_library"),
    ("torchscript_opened_with_load", Model(LOAD, "save(nn.ReLU())"), "weights_only"),
    ("gpu_weights_on_cpu", Model("torch.load('model.pt', map_location='cuda:0')", STATE), "map_location_without_gpu"),
    ("map_location_without_gpu", Model("torch.load('model.pt', map_location='gpu')", STATE), None),
    ("checkpoint_opened_as_torchscript",
     Model("torch.jit.load('model.pt')",
           "with zipfile.ZipFile('model.pt', 'w') as file: file.writestr('m/version', '3')"), None),
    ("weights_from_newer_torch", Model(LOAD, f"rewrite({STATE}, '/version', lambda _: b'x')"), None),
    ("truncated_weights", "torch.save([1], buffer := io.BytesIO())\ntorch.load(buffer)", None),
    ("truncated_weights", Model("file = open('m.pkl', 'rb')\nfor _ in 'ab': pickle.load(file)",
                                "Path('m.pkl').write_bytes(pickle.dumps(1))"), None),
    ("truncated_weights", Model("torch.jit.load('model.pt')", "write('model.pt', 'an ONNX file ' * 9)"), None),
    ("state_dict_used_as_model", serving("collections.OrderedDict(out=[1]).argmax(1)"), None),
    ("state_dict_used_as_model", serving("{'input_ids': torch.ones(1)}.to('cpu')"), "container_used_as_tensor"),
    ("model_used_as_state_dict", "nn.ReLU().load_state_dict('model.pt')", None),
    ("untrained_weights", Model(PLAIN), None),
    ("state_dict_prefix", "nn.Linear(1, 1).load_state_dict(nn.DataParallel(nn.RNN(1, 1)).state_dict())",
     "state_dict_keys"),
    ("state_dict_nested", "nn.Linear(1, 1).load_state_dict({'model': 'resnet', 'epoch': 3})", "state_dict_keys"),
    ("state_dict_shapes", "torch.ones(2) + torch.ones(3)", None),
    ("state_dict_keys", "nn.Linear(1, 1).load_state_dict({'weight': [[1.0]], 'bias': [1.0]})", None),
    ("torchscript_operator_missing", "torch.ops.absent.nms", None),
    # Imports
    ("numpy_abi", "numpy.ones(3).reshape(2, 2)", None),
    ("c_library_too_old", error("libfoo.so: version `FOO_2.1' not found", "ImportError"), None),
    ("opengl_missing", error("libGL.so.1: cannot open shared object file: No such file", "OSError"),
     "system_library_missing"),
    ("system_library_missing", "ctypes.CDLL('./ops/libmine.so')", None),
    ("extension_for_another_torch", error("_C.so: undefined symbol: cblas_sgemm", "ImportError"), None),
    ("module_shadowed", Model("from colorsys import Net", "sys.modules.pop('colorsys'); write('colorsys.py')"),
     "own_module_lacks_name"),
    ("circular_import", Model("from net import Net", "write('net.py')"), "own_module_lacks_name"),
    ("server_module_missing", "import ts_helpers", "missing_module"),
    ("server_module_misnamed", "import torchserve_dashboard", "missing_module"),
    ("handler_not_packed", "import service", "missing_module"),
    ("model_file_not_python", Model(PLAIN, "write('net.py', 'import absent')", manifest={"modelFile": "net.py"}),
     "missing_module"),
    ("removed_from_python",
     Model(error("No module named 'cgi'", "ModuleNotFoundError"), facts={"python_version": "3.12"}),
     "missing_module"),
    ("removed_from_python name_removed_from_library", "collections.Mappings", None),
    ("python_built_without_module missing_module", "import winreg", None),
    ("submodule_not_imported", "import PIL\nPIL.Absent", "name_removed_from_library"),
    ("name_removed_from_library", Model("import net\nnet.build", "write('net.py', '__version__ = \"2\"')"),
     "own_module_lacks_name"),
    ("call_removed_from_library", "(lambda: 1)(use_auth_token=1)", None),
    ("call_removed_from_library", "numpy.ones(1).cuda()", None),
    ("pipeline_task_removed", "import transformers\ntransformers.pipeline('sentiment')", None),
    ("module_misplaced", Model("from mmcv.utils import Registry", "write('utils.py', 'size = 1')"), "missing_module"),
    ("own_module_lacks_name", "json.absent", None),
    ("missing_module", "import numpy.gone", "name_removed_from_library"),
    ("missing_module", "try:\n    import absent\nexcept ImportError:\n    int('fallback')", None),
    ("relative_import", Model("import lib.a", "write('lib/a.py', 'from ..b import c')"), None),
    ("module_not_imported", "print(lables)", None),
    ("module_not_imported", "if False:\n    import csv\ncsv.reader", None),
    ("syntax_error", serving("import ast\nast.literal_eval(row['body'].decode())", b"(1"), None),
    # Files
    ("program_missing", Model("subprocess.run(['./tool'])", "os.chmod(write('tool', '#!/absent/sh'), 0o755)"), None),
    ("program_missing file_outside_archive", "subprocess.run(['ls'], cwd='/absent')", None),
    ("command_not_split file_not_packed", "subprocess.run(['absent-ocr', '-l'])", "program_missing"),
    ("output_folder_missing", "open('out/result.txt', 'rb')", "file_not_packed"),
    ("model_file_not_packed", error("Missing the vocabulary file"), None),
    ("file_at_another_path", Model("os.chdir('/')\nopen('labels.json')", "write('labels.json')"),
     "file_outside_archive"),
    ("file_not_packed", serving("open(row['body'].decode())", b"kitten.jpg"), None),
    ("file_not_packed", "open('s3://bucket/labels.json')", None),
    ("file_not_packed", "try:\n    open('cache.bin')\nexcept OSError:\n    int('fallback')", None),
    ("file_outside_archive", "open('/absent/result.txt', 'w')", "output_folder_missing"),
    # Handlers
    ("typed_handler", "class Unservable(Exception): pass\nraise Unservable('today')", None),
    ("no_entry_point", "def handle(batch, context): None.handle", None),
    ("wrong_signature", "def input_fn(body): pass\ninput_fn(1, 2)", None),
    ("batch_used_at_load", "def handle(batch, context): len(print())", None),
    ("several_handler_classes", "class H: pass", "no_entry_point"),
    ("several_model_classes", Model(PLAIN, "write('net.py', 'class Net:\\n def __init__(s): 1 / 0')",
                                    manifest={"modelFile": "net.py"}), None),
    ("base_method_not_called",
     "class A:\n    def __init__(s): s.a = 1\nclass B(A):\n    def __init__(s): super().__init__(); del s.a\nB().a",
     None),
    ("base_method_not_called",
     Model(BASE + "class H(BaseHandler):\n"
                  "    def initialize(self, c):\n        self.model = None\n        self.model()"),
     None),
    ("none_from_absent_key", "table = {'model': None}\ntable.get('model').eval()", None),
    ("no_such_context_attribute", "import decimal\ndecimal.Context().model\n", None),
    ("no_such_context_attribute", "class Context: pass\nContext().model", None),
    ("parses_command_line", "import argparse\nargparse.ArgumentParser().parse_args(['--bad'])", "called_exit"),
    ("reads_command_line", "first, second = 'a'.split()", None),
    ("called_exit", "subprocess.run(['false'], check=True)", None),
    # Requests
    ("body_already_parsed", serving("'label'.decode()", media_type="text/plain"), None),
    ("body_already_parsed", serving("row['body']['text'].decode()", b'{"text": "abc"}', **JSON), None),
    ("body_not_parsed", serving("row['body']['text']", b'{"text"', **JSON), "body_not_json"),
    ("body_not_parsed", serving("stored = bytearray(b'[]')\nstored['text']", b"{}"), None),
    ("body_not_json", serving("json.loads('{')", b"{}"), None),
    ("body_not_text", serving("b'\\xff'.decode()"), None),
    ("body_sent_as_form", serving("row['body']['body']", b"{}", **JSON), None),
    ("body_is_not_a_field", serving("row['body']['data']", b"{}", **JSON), None),
    ("body_not_an_image image_in_base64", serving(OPEN_IMAGE.format("row['body'][1:]"), b"\x89PNG"), None),
    ("image_not_read_from_request", serving(OPEN_IMAGE.format("row['body']"), b""), "body_not_an_image"),
    ("unequal_sizes_in_batch", serving("torch.stack([torch.ones(2), torch.ones(3)])"), None),
    ("image_has_alpha_channel", serving("boxes = torch.ones(4, 1, 1)\nboxes - torch.ones(3, 1, 1)"), None),
    ("not_base64", serving("base64.b32decode('ME')"), None),
    ("sequence_too_long", serving("nn.Embedding(8, 2)(torch.arange(9))"), "id_outside_embedding"),
    ("id_outside_embedding", serving("torch.ones(2, 2).index_select(0, torch.tensor([5]))"), None),
    ("top_k_too_large", serving("torch.ones(2).topk(1, dim=3)"), None),
    ("environment_variable_not_set", "dict(HOME=1)['PATH']", None),
    ("context_not_set_yet", "job = types.SimpleNamespace(context=None)\njob.context.manifest", None),
    ("built_in_handler_misnamed", "import audio_classifier", "missing_module"),
    ("built_in_handler_misnamed", Model("import base_handler", "write('lib/base_handler.py')"), "module_misplaced"),
    ("rows_of_unequal_length", serving("numpy.ones(2)[0:1][0] = [1, 2]"), None),
    ("wrong_input_shape", serving("nn.Sequential(nn.Linear(1, 2), nn.Linear(3, 1))(torch.ones(1, 1))"),
     "shapes_differ_inside_model"),
    ("shapes_differ_inside_model wrong_input_shape", serving("torch.ones(1, 2) @ torch.ones(3, 1)"), None),
    ("wrong_feature_count", quoted("X has 3 features, but Ridge is expecting 2 features"), None),
    ("wrong_input_type", serving("nn.Sequential(nn.Linear(1, 1), nn.Linear(1, 1).double())(torch.ones(1))"), None),
    ("container_used_as_tensor", serving("['a'].argmax()"), None),
    # Hugging Face
    ("gated_model", error("401 Client Error. Repository Not Found for url", "RepositoryNotFoundError"), None),
    ("hub_offline", error("We couldn't connect to 'https://hub' to load the files", "OSError"), "hub_out_of_reach"),
    ("hub_out_of_reach", AUTO + "AutoConfig.from_pretrained('nobody/nothing')", "hub_offline"),
    ("model_folder_missing",
     "import huggingface_hub\nhuggingface_hub.hf_hub_download(os.path.abspath(write('a/b/c')), 'config.json')", None),
    ("model_folder_without_weights",
     AUTO + "write('m/config.json', '{\"model_type\": \"bert\"}'); write('m/model.safetensors', LFS)\n"
     "AutoModel.from_pretrained('m')", "git_lfs_pointer"),
    ("model_folder_without_config transformers_too_old",
     AUTO + "write('m/config.json', '{')\nAutoConfig.from_pretrained('m')", None),
    # CUDA
    ("cuda_device_assert", quoted("CUDA error: device-side assert triggered"), None),
    ("cuda_device_assert", serving("nn.Embedding(1, 1)(torch.tensor([5]))"), "id_outside_embedding"),
    ("cuda_illegal_access", error("CUDA error: uncorrectable ECC error encountered"), "gpu_hardware_error"),
    ("gpu_hardware_error", error("CUDA error: misaligned address"), "cuda_illegal_access"),
    ("cublas_failed", error("CUDA error: CUBLAS_STATUS_NOT_SUPPORTED when calling"), "cuda_error"),
    ("nccl_duplicate_gpu", error("NCCL error in: NCCLUtils.hpp:275, invalid usage"), "nccl_error"),
    ("nccl_error", error("Distributed package doesn't have NCCL built in"), None),
    ("gpu_not_supported", error("Could not run 'torchvision::nms' with arguments from the 'CUDA' backend"), None),
    ("driver_too_old", error("Found no NVIDIA driver on your system."), "no_nvidia_driver"),
    ("torch_without_cuda", error("Torch not compiled with XPU enabled", "AssertionError"), None),
    ("no_nvidia_driver", error("CUDA error: CUDA-capable device(s) is/are busy or unavailable"), "cuda_error"),
    ("gpu_id_is_none no_such_gpu", "torch.device('cuda:first')", None),
    ("cuda_out_of_memory", quoted("CUDA out of memory"), None),
    ("cuda_after_fork", error("daemonic processes are not allowed to have children", "AssertionError"), None),
    ("tensors_on_two_devices", error("Input type (torch.cuda.FloatTensor) and weight type (torch.cuda.HalfTensor)"),
     None),
    ("tensors_on_two_devices", error("Expected all tensors to be on the same device, but found meta and cpu!"), None),
    ("cuda_error", error("CUDA is fine"), None),
    # The host
    ("allocation_refused", quoted("std::bad_alloc"), None),
    ("shared_memory_full", error("DataLoader worker (pid 7) is killed by signal: Killed."), None),
    ("disk_full", "raise OSError(28, os.strerror(28), '/dev/shm/batch')", "shared_memory_full"),
    ("disk_full", quoted("No space left on device"), None),
    ("too_many_open_files", "raise OSError(23, os.strerror(23))", None),
    ("read_only_file_system", "raise OSError(13, os.strerror(13), '/cache')", None),
    ("broken_pool", serving("with ProcessPoolExecutor(1) as pool: pool.submit(os._exit, 1).result()"), None),
    ("too_many_threads", "import threading\nthread = threading.Thread(); thread.start(); thread.start()", None),
]

MB = 1 << 20
MEMORY = MemoryFigures(800 * MB, "cgroup", 790 * MB, growth_per_request=MB)
GROWN = {"grown_bytes": str(400 * MB)}


def holding(size, has_graph=False):
    return replace(MEMORY, holders=[Holder("handler.kept", "list", size * MB, has_graph)])


# Faults that the server sees for itself: the rules that must keep quiet, the fault, and the rule that fits.
OBSERVATIONS = [
    ("bus_error illegal_instruction", Kind.CRASH, Evidence(signal="SIGSEGV"), "native_crash"),
    ("native_crash", Kind.CRASH, Evidence(signal="SIGABRT", output=["what(): std::bad_alloc"]), "allocation_refused"),
    ("killed_for_memory does_not_fit", Kind.CRASH, Evidence(signal="SIGKILL", memory=MEMORY), None),
    ("gpu_check_hung", Kind.LOAD_TIMEOUT, Evidence(), "load_timeout"),
    ("load_timeout", Kind.LOAD_TIMEOUT, Evidence(facts={"gpu_check": "hung"}), "gpu_check_hung"),
    ("streamed_to_nobody", Kind.TIMEOUT, Evidence(), "timeout"),
    ("timeout", Kind.TIMEOUT, Evidence(facts={"streamed_to_nobody": "true"}), "streamed_to_nobody"),
    ("output_not_a_list output_not_serialisable bad_typed_result response_too_large", Kind.BAD_OUTPUT,
     Evidence(facts={"reason": "wrong_length"}), "output_wrong_length"),
    ("output_wrong_length", Kind.BAD_OUTPUT, Evidence(facts={"reason": "not_a_list"}), "output_not_a_list"),
    ("name_taken install_failed cannot_serve", Kind.BAD_ARCHIVE, Evidence(facts={"error": "No such file", "url": "m"}),
     "bad_archive"),
    ("bad_archive", Kind.BAD_ARCHIVE, Evidence(facts={"error": "m is gated.", "fix": "Log in."}), "cannot_serve"),
    ("bad_archive", Kind.BAD_ARCHIVE,
     Evidence(facts={"error": "Model version 1 is already registered for model m", "url": "m"}), "name_taken"),
    ("leak_outside_python", Kind.MEMORY_LEAK, Evidence(memory=holding(1), facts={**GROWN, "census": "partial"}),
     "leak"),
    ("leak_of_autograd_graphs", Kind.MEMORY_LEAK, Evidence(memory=holding(400), facts=GROWN), "leak"),
    ("leak", Kind.MEMORY_LEAK, Evidence(memory=holding(1), facts=GROWN), "leak_outside_python"),
]
# fmt: on


@pytest.mark.parametrize("quiet, model, rule", EXCEPTIONS, ids=[row[0] for row in EXCEPTIONS])
def test_a_rule_keeps_quiet_about_a_similar_exception(run_model, tmp_path, quiet, model, rule):
    found = run_model(model, tmp_path)
    assert found.rule == rule and rule not in quiet.split(), found.cause
    assert rule or not found.advice


@pytest.mark.parametrize("quiet, kind, evidence, rule", OBSERVATIONS, ids=[row[0] for row in OBSERVATIONS])
def test_a_rule_keeps_quiet_about_a_similar_fault(quiet, kind, evidence, rule):
    assert diagnose(Fault(kind, "m", "1.0", Phase.REQUEST, evidence)).rule == rule and rule not in quiet.split()


def test_every_rule_has_a_look_alike():
    rules = {rule.name for rules in (RULES, *observed.RULES.values()) for rule in rules}
    assert rules == {name for row in (*EXCEPTIONS, *OBSERVATIONS) for name in row[0].split()}
