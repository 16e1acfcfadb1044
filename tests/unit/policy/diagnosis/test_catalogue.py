"""Each known way to fail, caused for real where a CPU can. Where a case has a `fix`, it follows the advice.

Signals, wrong outputs and the loader's own errors need a server, and are in tests/e2e/test_diagnosis.py.
"""

import base64
import io
from dataclasses import dataclass, replace

import pytest
from PIL import Image

from stoker.domain.incident import Kind, Outlook
from stoker.policy.diagnosis.matcher import RULES
from support.mistakes import BASE, Model, recorded, serving

POISONED, TRANSIENT, UNKNOWN = Outlook.POISONED, Outlook.TRANSIENT, Outlook.UNKNOWN


@dataclass
class Case:
    rule: str
    model: Model | str
    cause: str
    advice: str
    fix: tuple[str, str] | dict | None = None  # a change to the code and its setup, or new fields for the model
    outlook: Outlook = Outlook.PERMANENT
    kind: Kind | None = None

    def __post_init__(self):
        self.model = Model(self.model) if isinstance(self.model, str) else self.model

    def fixed(self):
        if isinstance(self.fix, dict):
            return replace(self.model, **self.fix)
        return replace(self.model, code=self.model.code.replace(*self.fix), setup=self.model.setup.replace(*self.fix))


def gpu(rule, text, cause, advice, outlook=Outlook.PERMANENT, kind=Kind.GPU_ERROR, type="RuntimeError"):
    code = recorded(type, text)
    return Case(rule, code if outlook is Outlook.PERMANENT else serving(code), cause, advice, None, outlook, kind)


def request(rule, model, cause, advice, fix):
    return Case(rule, model, cause, advice, fix, Outlook.THIS_REQUEST)


def script(code, **options):
    return Model(code, packaging="sagemaker", **options)


def picture(mode="RGB"):
    Image.new(mode, (2, 2)).save(file := io.BytesIO(), "PNG")
    return file.getvalue()


STATE = "save(nn.Linear(200, 200).state_dict())"
LOAD_STATE = "nn.Linear(200, 200).load_state_dict(torch.load('model.pt'))"
SCRIPTED = "torch.jit.trace(nn.ReLU(), torch.ones(1)).save('model.pt')\n"
NET = (
    "write('net.py', 'import torch\\nclass Net(torch.nn.Linear):\\n    def __init__(s): super().__init__(200, 200)')\n"
)
PLAIN = BASE + "class H(BaseHandler): pass"
EAGER = {"modelFile": "net.py", "serializedFile": "model.pt"}
LOAD, TRUSTED = "torch.load('model.pt')", "torch.load('model.pt', weights_only=False)"
AUTO = "from transformers import AutoConfig, AutoModel, BertConfig, BertModel, BertTokenizer\n"
BERT = AUTO + "BertModel(BertConfig(vocab_size=9, hidden_size=12, num_hidden_layers=0)).save_pretrained('m')\n"
JSON = {"media_type": "application/json"}
OPEN_IMAGE = "from PIL import Image\nImage.open(io.BytesIO({}))"
NORMALISE = OPEN_IMAGE.format("row['body']").replace("\n", "\nimage = ")
NORMALISE += "\npixels = torch.tensor(numpy.array(image)).permute(2, 0, 1)\npixels - torch.ones(3, 1, 1)"
SHORT_BERT = AUTO + "model = BertModel(BertConfig(vocab_size=20, hidden_size=12, num_hidden_layers=0, "
SHORT_BERT += "max_position_embeddings=8))"
SHORT_GPT = "from transformers import GPT2Config, GPT2Model\n"
SHORT_GPT += "model = GPT2Model(GPT2Config(vocab_size=20, n_embd=12, n_layer=1, n_positions=8))"
MODEL_FN = "def model_fn(folder): return len\n"
ON_GPU = "rewrite(save(torch.ones(1)), 'data.pkl', lambda b: b.replace(b'\\3\\0\\0\\0cpu', b'\\6\\0\\0\\0cuda:0'))"
REAL = {"setup": STATE}
ON_CPU = ("'cuda'", "'cpu'")

# fmt: off
WEIGHTS = [
    Case("class_saved_from_script", Model(TRUSTED, "save_from('__main__')"), "__main__.Net", "state_dict", REAL),
    Case("pickle_needs_training_code", Model(TRUSTED, "save_from('models')"), "model.pt is a pickle",
         "same import name",
         ("'models')", "'models'); write('models.py', 'import torch\\nclass Net(torch.nn.Module): pass')")),
    Case("missing_module", Model(TRUSTED, "save_from('skimage')"), "skimage is not installed", "scikit-image"),
    Case("weights_only", Model(LOAD, "save(nn.Linear(1, 1))"), "torch.nn.modules.linear.Linear", "weights_only=False",
         (LOAD, TRUSTED)),
    Case("weights_only", Model(LOAD, "save({'best': numpy.float32(1)})"), "numpy", "weights_only=False",
         (LOAD, TRUSTED)),
    Case("weights_only", Model(PLAIN, NET + "save(nn.Linear(200, 200))", manifest=EAGER), "refused", "state_dict()",
         {"setup": NET + STATE}),
    Case("torchscript_opened_with_load", Model(LOAD, SCRIPTED), "is TorchScript", "torch.jit.load",
         ("torch.load", "torch.jit.load")),
    Case("torchscript_opened_with_load", Model(PLAIN, NET + SCRIPTED, manifest=EAGER), "is TorchScript",
         "without --model-file", {"manifest": {"serializedFile": "model.pt"}}),
    Case("gpu_weights_on_cpu", Model(LOAD, ON_GPU), "saved on a GPU", "map_location='cpu'",
         (LOAD, "torch.load('model.pt', map_location='cpu')")),
    Case("map_location_without_gpu", Model("torch.load('model.pt', map_location='cuda')", STATE), "names a GPU",
         "use the CPU", ON_CPU),
    Case("truncated_weights", Model(LOAD, f"cut({STATE}, 100_000)"), "It has 100000 bytes", "checksum", REAL),
    Case("truncated_weights", Model(LOAD, f"cut({STATE}, 20_000)"), "model.pt is empty or cut short", "checksum"),
    Case("truncated_weights", Model(LOAD, f"cut({STATE}, 0)"), "It has 0 bytes", "copy it again"),
    Case("truncated_weights", Model(LOAD, "cut(save(torch.ones(9999), _use_new_zipfile_serialization=False), 5000)"),
         "5000", "checksum"),
    Case("truncated_weights",
         Model("load_file('b.safetensors')",
               "for name in 'ab': save_file({'w': torch.ones(999)}, f'{name}.safetensors')\ncut('b.safetensors', 500)"),
         "b.safetensors", "checksum"),
    Case("git_lfs_pointer", "torch.load(write('model.pt', LFS))", "model.pt is a Git LFS pointer", "git lfs pull",
         ("write('model.pt', LFS)", STATE)),
    Case("git_lfs_pointer", "torch.load(write('weights', LFS), weights_only=False)", "Git LFS", "git lfs pull"),
    Case("git_lfs_pointer", "torch.jit.load(write('model.pt', LFS))", "Git LFS", "git lfs pull"),
    Case("git_lfs_pointer", "load_file(write('m.safetensors', LFS))", "Git LFS", "git lfs pull"),
    Case("git_lfs_pointer", "with open(write('m.pkl', LFS), 'rb') as file:\n    pickle.load(file)", "m.pkl", "lfs"),
    Case("git_lfs_pointer", Model("pickle.load(open('m.pkl', 'rb'))", "write('m.pkl', LFS)"), "m.pkl", "lfs"),
    Case("web_page_as_weights", Model(LOAD, "write('model.pt', '<!DOCTYPE html>403')"), "a web page", "Download", REAL),
    Case("not_weights", "pickle.loads(b'<p>Forbidden')", "does not begin as a weights file", "real file",
         ("b'<p>Forbidden'", "pickle.dumps(1)")),
    Case("wrong_reader", Model("torch.load(open('model.pt', 'rb'))", "Path('model.pt').write_bytes(pickle.dumps([1]))"),
         "written by pickle", "pickle.load", ("torch.load", "pickle.load")),
    Case("wrong_reader", Model("pickle.load(open('model.pt', 'rb'))", STATE), "by torch.save", "with torch.load",
         ("pickle.load", "torch.load")),
    Case("wrong_reader", Model(LOAD, "save_file({'w': torch.ones(9)}, 'model.pt')"), "by safetensors", "load_file",
         ("torch.load", "load_file")),
    Case("wrong_reader", Model("torch.jit.load('model.pt')", "save([1], _use_new_zipfile_serialization=False)"),
         "by torch.save", "with torch.load", ("jit.", "")),
    Case("state_dict_used_as_model", Model(LOAD + ".eval()", STATE), "only weights", "load_state_dict",
         {"code": LOAD_STATE}),
    Case("state_dict_used_as_model", serving("model(1)", top=f"model = {LOAD}", setup=STATE), "only weights", "Build"),
    Case("model_used_as_state_dict", "nn.ReLU().load_state_dict(nn.ReLU())", "a whole torch.nn", "state_dict()",
         ("())", "().state_dict())")),
    Case("checkpoint_opened_as_torchscript", Model("torch.jit.load('model.pt')", STATE), "not corrupt",
         "Open it with torch.load", {"code": LOAD_STATE}),
    Case("checkpoint_opened_as_torchscript", Model(PLAIN, NET + STATE, manifest={"serializedFile": "model.pt"}),
         "not corrupt", "--model-file", {"manifest": EAGER}),
    Case("checkpoint_opened_as_torchscript", script("", setup=STATE), "not corrupt", "Define model_fn",
         {"code": f"def model_fn(folder): {LOAD_STATE}"}),
    Case("untrained_weights", Model(PLAIN, NET, manifest={"modelFile": "net.py"}), "untrained", "Keep one state dict",
         {"setup": NET + STATE}),
    Case("state_dict_prefix",
         "state = nn.DataParallel(nn.Linear(1, 1)).state_dict()\nnn.Linear(1, 1).load_state_dict(state)", "'module.'",
         "{key.removeprefix('module.'): value for key, value in state.items()}",
         ("(state)", "({key.removeprefix('module.'): value for key, value in state.items()})")),
    Case("state_dict_nested", "nn.Linear(1, 1).load_state_dict({'epoch': 3, 'ema': nn.Linear(1, 1).state_dict()})",
         "training checkpoint", "checkpoint['ema']", ("})", "}['ema'])")),
    Case("state_dict_nested",
         "nn.Linear(1, 1).load_state_dict({'state_dict': nn.ModuleDict({'net': nn.Linear(1, 1)}).state_dict()})",
         "'state_dict'", "Strip 'net.'"),
    Case("state_dict_shapes", "nn.Linear(4, 2).load_state_dict(nn.Linear(4, 3).state_dict())",
         "weight is [3, 4] in the file and [2, 4] here", "constructor", ("4, 2", "4, 3")),
    Case("state_dict_keys", "nn.Linear(1, 1).load_state_dict(nn.Linear(1, 1, bias=False).state_dict())",
         "It lacks bias", "Compare the keys", ("(1, 1)", "(1, 1, bias=False)")),
    Case("weights_from_newer_torch", Model(LOAD, f"rewrite({STATE}, '/version', lambda _: b'99')"), "version 99",
         "Upgrade torch", REAL),
    Case("torchscript_operator_missing",
         Model("torch.jit.load('model.pt')",
               SCRIPTED + "rewrite('model.pt', '.py', lambda code: code.replace(b'torch.relu', b'ops.absent.nms'))"),
         "absent::nms", "Import the library",
         ("torch.jit.load", "torch.library.define('absent::nms', '(Tensor x) -> Tensor')\ntorch.jit.load")),
]

LISTED = {"requirements": "absent", "install_py_dep_per_model": "false"}
IMPORTS = [
    Case("built_in_handler_misnamed", "from base_handler import BaseHandler", "built-in handler",
         "ts.torch_handler.base_handler", ("from base", "from ts.torch_handler.base")),
    Case("missing_module", "import skimage.io", "skimage is not installed", "scikit-image"),
    Case("missing_module", "import absent", "not in the archive", "--extra-files", {"setup": "write('absent.py')"}),
    Case("missing_module", Model("import absent", facts=LISTED), "install_py_dep_per_model is false",
         "Set install_py_dep_per_model=true"),
    Case("missing_module", Model("import absent", facts={"install_py_dep_per_model": "true"}), "absent",
         "--requirements-file"),
    Case("missing_module", Model("import absent", packaging="folder"), "the model's folder", "to the model's folder",
         {"setup": "write('absent.py')"}),
    Case("missing_module", script("import absent\n" + MODEL_FN), "absent", "code/requirements.txt",
         {"setup": "write('code/absent.py')"}),
    Case("module_misplaced", Model("import helper", "write('lib/helper.py')"), "has lib/helper.py", "as lib.helper",
         ("import helper", "import lib.helper")),
    Case("module_misplaced", Model("from helpers.text import clean", "write('text.py', 'clean = 1')"), "has text.py",
         "Import it as text.", ("helpers.", "")),
    Case("module_shadowed",
         Model("from colorsys import rgb_to_hsv", "sys.modules.pop('colorsys'); write('colorsys.py')"),
         "colorsys.py hides the installed", "another name", ("colorsys.py", "colours.py")),
    Case("circular_import", Model("import net\nSIZE = 1", "write('net.py', 'from handler import SIZE')"),
         "handler.py is used before", "into the function", ("'from", "'def build(): from")),
    Case("own_module_lacks_name", Model("import lib.text", "write('lib/__init__.py')"), "has no text", "was packed",
         ("__init__", "text")),
    Case("own_module_lacks_name", Model("from net import Net", "write('net.py', '__version__ = \"1\"')"),
         "net (net.py) has no Net", "spelling", ("__version__", "Net")),
    Case("server_module_missing", "import ts.absent", "ts.absent", "Check the name", ("absent", "context")),
    Case("server_module_misnamed", "import torchserve", "API as ts", "Do not install", ("torchserve", "ts")),
    Case("handler_not_packed", Model("", manifest={"handler": "service:handle"}), "no service.py", "--handler",
         {"manifest": {}}),
    Case("model_file_not_python", Model(PLAIN, NET + STATE, manifest={"modelFile": "model.pt"}), "names model.pt",
         "--serialized-file", {"manifest": EAGER}),
    Case("removed_from_python", "from collections import Mapping", "removed in Python 3.10", "collections.abc.Mapping",
         ("collections", "collections.abc")),
    Case("removed_from_python",
         Model(recorded("ModuleNotFoundError", "No module named 'imp'"), facts={"python_version": "3.12"}),
         "imp was removed in Python 3.12", "importlib"),
    Case("removed_from_python",
         Model(recorded("ModuleNotFoundError", "No module named 'cgi'"), facts={"python_version": "3.13"}),
         "cgi was removed in Python 3.13", "legacy-cgi"),
    Case("python_built_without_module", recorded("ModuleNotFoundError", "No module named '_lzma'"), "part of Python",
         "complete build"),
    Case("submodule_not_imported", "import PIL\nPIL.ImageGrab", "does not import it", "`import PIL.ImageGrab`",
         ("import PIL", "import PIL.ImageGrab")),
    Case("name_removed_from_library", "numpy.float", "no float in the installed version, numpy 2", "built-in float",
         ("numpy.", "")),
    Case("name_removed_from_library", "numpy.float_", "no np.float_ in the installed version, numpy 2", "`np.float64`",
         ("_", "64")),
    Case("name_removed_from_library", "numpy.product([1])", "no product", "numpy.prod.", ("product", "prod")),
    Case("name_removed_from_library", "from numpy.lib.function_base import average", "no function_base", "Pin"),
    Case("name_removed_from_library", "pickle.loads(b'cnumpy.lib.function_base\\nvectorize\\n.')", "numpy 2", "Pin"),
    Case("name_removed_from_library", "pickle.loads(b'cnumpy.linalg\\nGone\\n.')", "no Gone", "pickle was made for"),
    Case("name_removed_from_library", "from transformers import AdamW", "version, transformers ", "torch.optim.AdamW",
         ("transformers", "torch.optim")),
    Case("name_removed_from_library", "from transformers import TFAutoModel", "no TFAutoModel", "Use AutoModel,",
         ("TF", "")),
    Case("name_removed_from_library", "torch.laod", "no laod", "Check the spelling", ("laod", "load")),
    Case("call_removed_from_library", AUTO + "BertTokenizer().encode_plus('a')", "encode_plus", "tokenizer itself",
         (".encode_plus", "")),
    Case("call_removed_from_library", BERT + "AutoModel.from_pretrained('m', use_auth_token=False)", "use_auth_token",
         "Pass token", ("use_auth_", "")),
    Case("call_removed_from_library", "numpy.ones(2).ptp()", "numpy 2", "numpy.ptp(array)",
         {"code": "numpy.ptp(numpy.ones(2))"}),
    Case("call_removed_from_library", "numpy.array([1], copy=False)", "copy=False", "asarray",
         {"code": "numpy.asarray([1])"}),
    Case("call_removed_from_library", "numpy.fromstring(b'a', 'u1')", "fromstring", "frombuffer", ("string", "buffer")),
    Case("pipeline_task_removed", "import transformers\ntransformers.pipeline('summarization')", "summarization",
         "Auto classes", {"code": BERT + "AutoModel.from_pretrained('m')"}),
    Case("relative_import", Model("from .net import Net", NET), "handler.py has a relative", "dot", (" .net", " net")),
    Case("module_not_imported", "from csv import reader\ncsv.writer", "name csv", "`import csv`",
         ("from csv import reader", "import csv")),
    Case("syntax_error", "size = (1]", "handler.py, line 2", "Fix that line", ("]", ")")),
    Case("system_library_missing", "ctypes.CDLL('libabsent.so.1')", "libabsent.so.1 is not", "system package"),
    Case("opengl_missing",
         Model("sys.path.insert(0, 'site-packages'); import cv2",
               "write('site-packages/cv2.py', "
               "'raise ImportError(\"libGL.so.1: cannot open shared object file: No such file\")')"),
         "libGL.so.1", "opencv-python-headless"),
    Case("numpy_abi", recorded("ValueError", "numpy.dtype size changed, may indicate binary incompatibility."),
         "another major version of numpy", "numpy<2"),
    Case("numpy_abi", recorded("ImportError", "numpy.core.multiarray failed to import"), "numpy 2", "Upgrade"),
    Case("c_library_too_old", recorded("ImportError", "/lib/libc.so.6: version `GLIBC_2.34' not found (required"),
         "GLIBC_2.34", "newer base image"),
    Case("extension_for_another_torch", recorded("ImportError", "_C.so: undefined symbol: _ZN3c104cuda9SetDevice"),
         "another version of torch", "matching set"),
    Case("extension_for_another_torch", "torch.library.register_fake('torchabsent::nms')(lambda: None)",
         "Installed: torch 2", "matching set"),
]

FILES = [
    Case("file_at_another_path", Model("open(os.path.abspath('assets/labels.json'))", "write('labels.json')"),
         "no assets/labels.json, but it has labels.json", "--extra-files puts", ("assets/", "")),
    Case("file_at_another_path", script("def model_fn(d): open(f'{d}/w.pth')", setup="write('model/w.pth')"),
         "it has model/w.pth", "Open model/w.pth under model_fn's model_dir", ("{d}/", "{d}/model/")),
    Case("file_not_packed", Model("torch.jit.load('model.pth')", SCRIPTED), "is model.pt.", "spelling", ("pth", "pt")),
    Case("file_not_packed", serving("open('labels.json')"), "labels.json is not in the archive", "--extra-files",
         {"setup": "write('labels.json')"}),
    Case("file_not_packed", script("def model_fn(d): open(f'{d}/labels.json')"), "labels.json", "model.tar.gz",
         {"setup": "write('labels.json')"}),
    Case("file_outside_archive", Model("open('/absent/vocab.txt')", "write('vocab.txt')"), "has vocab.txt", "model_dir",
         ("/absent/", ""), UNKNOWN),
    Case("model_file_not_packed", Model(PLAIN, NET + STATE, manifest={**EAGER, "modelFile": "src/net.py"}),
         "That is src/net.py", "--model-file", {"manifest": EAGER}),
    Case("program_missing", serving("subprocess.run(['absent-ocr'])"), "program absent-ocr", "package manager",
         {"setup": "os.chmod(write('bin/absent-ocr', '#!/bin/sh'), 0o755); os.environ['PATH'] += ':bin'"}),
    Case("command_not_split", "subprocess.run('ls -l')", "whole command line", "list", ("'ls -l'", "['ls', '-l']")),
    Case("output_folder_missing", "open('out/result.txt', 'w')", "writes out/result.txt", "os.makedirs",
         ("open(", "os.makedirs('out'); open("), UNKNOWN),
]

OVERRIDES = BASE + """
class H(BaseHandler):
    def initialize(self, context):
        pass
    def handle(self, batch, context):
        return self.model(torch.ones(1))
"""
NO_SUPER = """
class Service:
    def __init__(self): self.name = "m"
class H(Service):
    def __init__(self): pass
def handle(batch, context): H().name
"""
CLASS = "class H:\n    def handle(self, batch, context): pass\n    def initialize(self, context):\n        "
HANDLERS = [
    Case("typed_handler", "class H:\n    def predict(self, text): pass", "text of predict has no annotation",
         "as in text: str", ("text)", "text: str)")),
    Case("no_entry_point", "class H: pass", "no method handle", "Give H a method", {"code": CLASS + "pass"}),
    Case("wrong_signature", "def handle(batch): pass", "handle does not take", "the batch and the context",
         ("batch", "batch, context")),
    Case("wrong_signature", script(MODEL_FN + "def predict_fn(data): return data", body=b"[1]", **JSON), "predict_fn",
         "(data, model)", ("(data)", "(data, model)"), UNKNOWN),
    Case("batch_used_at_load", "def handle(batch, context): return batch[0]", "with None", "batch is None",
         ("return batch", "return batch and batch")),
    Case("several_handler_classes", CLASS + "pass\nclass Other:\n    def handle(self, batch, context): pass",
         "exactly one class", "module-level handle", ("class Other", "def handle(data, context): pass\nclass Other")),
    Case("several_model_classes",
         Model(PLAIN, NET.replace("class", "class A: pass\\nclass") + STATE, manifest=EAGER),
         "exactly one class", "only the model's class", {"setup": NET + STATE}),
    Case("base_method_not_called", Model(OVERRIDES, SCRIPTED, b"x", manifest={"serializedFile": "model.pt"}),
         "BaseHandler.initialize sets self.model, but H.initialize", "super()", ("pass", "super().initialize(context)"),
         UNKNOWN),
    Case("base_method_not_called", NO_SUPER, "Service.__init__ sets self.name", "super()",
         ("pass", "super().__init__()"), UNKNOWN),
    Case("none_from_absent_key",
         CLASS + "self.model = context.system_properties.get('model')\n        self.model.eval()",
         "context.system_properties has no key 'model'", "Load the model yourself",
         ("context.system_properties.get('model')", "nn.ReLU()"), UNKNOWN),
    Case("none_from_absent_key", serving("row.get('data').decode()"), "given body: bytearray", "or row.get('body')",
         ("row.get('data')", "(row.get('data') or row.get('body'))"), UNKNOWN),
    Case("no_such_context_attribute", CLASS + "context.model", "has no model", "system_properties",
         ("context.model", "context.system_properties, context.manifest, context.model_name"), UNKNOWN),
    Case("context_not_set_yet",
         BASE + "class H(BaseHandler):\n    def initialize(self, context): self.context.manifest",
         "still None", "initialize is given", ("self.context", "context")),
    Case("environment_variable_not_set", "os.environ['NO_SUCH_FOLDER']", "NO_SUCH_FOLDER is not set", "os.environ.get",
         ("['NO_SUCH_FOLDER']", ".get('NO_SUCH_FOLDER', '.')"), UNKNOWN),
    Case("parses_command_line",
         "import argparse\nparser = argparse.ArgumentParser()\nparser.add_argument('data')\nparser.parse_args()",
         "parses the command line", "__main__", ("parser.parse", "if __name__ == '__main__': parser.parse")),
    Case("reads_command_line", "_, source = sys.argv", "sys.argv", "__main__", ("_,", "if __name__ == '__main__': _,")),
    Case("called_exit", "sys.exit(3)", "exit code was 3", "Raise an exception", None, UNKNOWN),
]

LINEAR = "model = nn.Sequential(nn.Linear(4, 2), nn.Linear(2, 1))"
INPUTS = [
    request("body_already_parsed", serving("row['body'].decode()", b"{}", **JSON),
            "given body: dict (application/json)",
            "application/octet-stream", {"media_type": "application/octet-stream"}),
    request("body_already_parsed", serving("json.loads(row.get('body'))", b"{}", **JSON), "expects bytes",
            "Accept both",
            {"media_type": "application/octet-stream"}),
    request("body_already_parsed", script(MODEL_FN + "def input_fn(body, kind): return io.BytesIO(body).read()",
                                          body=b"[1]", **JSON),
            "already decoded", "application/octet-stream", {"media_type": "application/octet-stream"}),
    request("body_not_parsed", serving("row['body']['text']", b'{"text": 1}'), "expects parsed JSON", "Content-Type",
            JSON),
    request("body_not_json", serving("row['body']['text']", b'{"text": 1', **JSON), "not valid JSON", "Correct",
            {"body": b'{"text": 1}'}),
    request("body_not_json", serving("json.loads(row['body'])", b"{"), "not valid JSON", "Correct", {"body": b"{}"}),
    request("body_not_text", serving("row['body'].decode()", "sueño".encode("latin-1")), "another encoding", "as utf-8",
            {"body": "sueño".encode()}),
    request("body_is_not_a_field", serving("row['data']"), "whole `body`", "or row.get('body')",
            ("row['data']", "row.get('data') or row.get('body')")),
    request("body_not_an_image", serving(OPEN_IMAGE.format("row['body']")), "not an image", "400", {"body": picture()}),
    request("image_not_read_from_request", serving(OPEN_IMAGE.format("row.get('data')"), picture()), "no bytes",
            "row.get('body')", ("'data'", "'body'")),
    request("image_in_base64", serving(OPEN_IMAGE.format("row['body']"), base64.b64encode(picture())), "base64",
            "b64decode", ("row['body']", "base64.b64decode(row['body'])")),
    request("wrong_input_shape", serving("model(torch.ones(1, 3))", top=LINEAR), "[1, 3], does not fit",
            "preprocessing",
            ("1, 3", "1, 4")),
    request("wrong_input_shape", serving("nn.Conv2d(3, 1, 1)(torch.ones(1, 4, 2, 2))"), "4 channels against 3",
            "preprocessing", ("1, 4", "1, 3")),
    Case("shapes_differ_inside_model", serving("model(torch.ones(1, 4))", top=LINEAR.replace("(2, 1)", "(3, 1)")),
         "inside the model", "other layer sizes", ("(3, 1)", "(2, 1)"), UNKNOWN),
    request("wrong_input_type", serving("model(torch.ones(1, 4).double())", top=LINEAR), "is torch.float64",
            ".to(torch.float32)", (".double()", ".double().to(torch.float32)")),
    request("wrong_input_type", serving("model(torch.ones(1, 4))", top=LINEAR + ".bfloat16()"), "is torch.float32",
            ".to(torch.bfloat16)", ("(1, 4)", "(1, 4).to(torch.bfloat16)")),
    request("wrong_feature_count",
            script("from sklearn.linear_model import Ridge\n"
                   "def model_fn(d): return Ridge().fit([[0, 0], [1, 1]], [0, 1])",
                   body=b"1,2,3", media_type="text/csv"),
            "rows of 3 values, and was trained on rows of 2", "without a label", {"body": b"2,3"}),
    request("unequal_sizes_in_batch",
            serving("torch.stack([torch.ones(2 + n) for n in range(len(batch))])", batch_size=2),
            "[2] and [3]", "batch size of 1", {"batch_size": 1}),
    request("image_has_alpha_channel", serving(NORMALISE, picture("RGBA")), "is RGBA", ".convert('RGB')",
            ("']))", "'])).convert('RGB')")),
    Case("not_base64", serving("base64.b64decode(row['body'])", b"aGk"), "lost its = padding", "whole base64",
         {"body": b"aGk="}, UNKNOWN),
    request("sequence_too_long", serving("model(torch.ones(1, 9, dtype=int))", top=SHORT_BERT), "has 8 rows",
            "truncation=True", ("1, 9", "1, 8")),
    request("sequence_too_long", serving("model(torch.ones(1, 9, dtype=int))", top=SHORT_GPT), "has 8 rows",
            "truncation=True", ("1, 9", "1, 8")),
    Case("id_outside_embedding", serving("model(torch.tensor([[50]]))", top=SHORT_BERT), "of 20 rows", "tokenizer",
         ("50", "19"), UNKNOWN),
    Case("top_k_too_large", serving("torch.ones(1, 2).topk(5)"), "top 5 of 2", "at most", ("(5)", "(2)"), UNKNOWN),
    Case("rows_of_unequal_length", serving("numpy.array([[1], [1, 2]])"), "differ in shape", "Pad", ("[1],", "[1, 0],"),
         UNKNOWN),
    Case("container_used_as_tensor", serving("collections.OrderedDict(out=torch.ones(2)).argmax()"), "OrderedDict of",
         "Pick the tensor", (").argmax", ")['out'].argmax"), UNKNOWN),
]

HUGGING_FACE = [
    Case("hub_offline", AUTO + "AutoConfig.from_pretrained('nobody/nothing')", "offline mode is on", "model_dir",
         {"code": BERT + "AutoConfig.from_pretrained(os.path.abspath('m'))"}),
    Case("hub_out_of_reach", recorded("OSError", "We couldn't connect to 'https://hub' to load the files, and"),
         "cannot reach", "model_dir", None, TRANSIENT),
    Case("gated_model", recorded("OSError", "You are trying to access a gated repo."), "gated", "HF_TOKEN"),
    Case("model_folder_missing", BERT + "AutoConfig.from_pretrained('/absent/a/m')", "/absent/a/m", "model_dir",
         ("'/absent/a/m'", "os.path.abspath('m')")),
    Case("model_folder_without_weights", BERT + "os.remove('m/model.safetensors')\nAutoModel.from_pretrained('m')",
         "holds: handler.py, m/config.json", "model.safetensors", ("os.remove", "")),
    Case("model_folder_without_config", BERT + "write('m/config.json', '{}')\nAutoConfig.from_pretrained('m')",
         "model_type", "config.json", ("write(", "(")),
    Case("transformers_too_old",
         AUTO + "write('m/config.json', json.dumps({'model_type': 'bert9'}))\nAutoConfig.from_pretrained('m')",
         "bert9. Installed: transformers", "Upgrade"),
]

GPU = [
    gpu("gpu_not_supported", "CUDA error: no kernel image is available for execution on the device",
        "no code for the GPU", "get_arch_list", type="AcceleratorError"),
    gpu("driver_too_old", "The NVIDIA driver on your system is too old (found version 11040).", "11040", "Upgrade"),
    gpu("torch_without_cuda", "Torch not compiled with CUDA enabled", "CPU-only", "gpu_id", type="AssertionError"),
    gpu("no_nvidia_driver", "Found no NVIDIA driver on your system.", "can see none", "--gpus"),
    Case("gpu_id_is_none", "gpu = None\ntorch.device(f'cuda:{gpu}')", "given no GPU", "gpu_id",
         ("(f'", "('cpu' if gpu is None else f'"), kind=Kind.GPU_ERROR),
    gpu("no_such_gpu", "CUDA error: invalid device ordinal", "GPU number", "gpu_id"),
    gpu("cuda_out_of_memory", "CUDA out of memory. Tried to allocate 20.00 MiB. GPU 0 has a total capacity of",
        "20.00 MiB", "smaller batches", TRANSIENT, Kind.OUT_OF_MEMORY, "OutOfMemoryError"),
    gpu("cublas_failed", "CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling", "cuBLAS", "fewer", POISONED),
    gpu("cuda_device_assert", "CUDA error: device-side assert triggered", "index out of range", "CPU", POISONED),
    gpu("cuda_illegal_access", "CUDA error: an illegal memory access was encountered", "unusable", "CPU", POISONED),
    gpu("gpu_hardware_error", "CUDA error: uncorrectable ECC error encountered", "hardware", "Xid", POISONED),
    gpu("cuda_after_fork", "Cannot re-initialize CUDA in forked subprocess.", "forked", "spawn"),
    gpu("cuda_error", "CUDA error: unknown error", "unknown error", "", UNKNOWN),
    gpu("tensors_on_two_devices", "Expected all tensors to be on the same device, but", "devices", "gpu_id", kind=None),
    gpu("tensors_on_two_devices", "Input type (torch.cuda.FloatTensor) and weight type (torch.FloatTensor) should",
        "devices", "gpu_id", kind=None),
    gpu("nccl_error", "NCCL error in: NCCLUtils.hpp:275, unhandled system error", "another rank", "NCCL_DEBUG",
        POISONED, type="DistBackendError"),
    gpu("nccl_duplicate_gpu", "NCCL error in: invalid usage\nDuplicate GPU detected", "two ranks", "own"),
]

FEW_FILES = "resource.setrlimit(resource.RLIMIT_NOFILE, (64, 64))\n"
FEW_FILES += "held = []\nfor _ in range(99): held += [open(__file__)]"
HOST = [
    Case("allocation_refused", "bytearray(1 << 60)", "out of memory", "Limit", ("60", "6"), TRANSIENT,
         Kind.OUT_OF_MEMORY),
    Case("allocation_refused", "numpy.ones(1 << 57)", "1.00 EiB", "Limit", None, TRANSIENT, Kind.OUT_OF_MEMORY),
    Case("allocation_refused", "torch.ones(1 << 57)", f"{1 << 59} bytes", "Limit", None, TRANSIENT, Kind.OUT_OF_MEMORY),
    Case("shared_memory_full", recorded("RuntimeError", "DataLoader worker (pid 7) is killed by signal: Bus error"),
         "MB free", "--shm-size", None, POISONED),
    Case("disk_full", "with open('/dev/full', 'w') as file:\n    file.write('x')", "MB free", "TMPDIR",
         ("/dev/full", "file"), TRANSIENT),
    Case("disk_full", "torch.save(torch.ones(99999), '/dev/full')", "disk is full", "TMPDIR", None, TRANSIENT),
    Case("read_only_file_system", "raise OSError(30, os.strerror(30), '/cache')", "path is /cache", "HF_HOME"),
    Case("too_many_open_files", FEW_FILES, "It has 64 open. The limit is 64", "Close files", ("__)", "__).close()"),
         POISONED),
    Case("broken_pool", serving("pool.submit(os._exit, 1).result()", top="pool = ProcessPoolExecutor(1)"), "has broken",
         "fresh worker", ("os._exit", "abs"), POISONED),
    Case("broken_pool", serving("pool.submit(abs, 1)", top="with ThreadPoolExecutor() as pool: pass"), "shut down",
         "fresh worker", None, POISONED),
    Case("too_many_threads", recorded("RuntimeError", "can't start new thread"), "another thread", "one pool", None,
         POISONED),
]
# fmt: on

CASES = [*WEIGHTS, *IMPORTS, *FILES, *HANDLERS, *INPUTS, *HUGGING_FACE, *GPU, *HOST]
NEED_A_SERVER = {"bus_error", "illegal_instruction", "native_crash", "script_class_in_doubt", "body_sent_as_form"}
# Following their advice takes another machine, image or installation, or only makes the error clearer.
NO_FIX_HERE = {
    *(case.rule for case in GPU),
    *("numpy_abi", "c_library_too_old", "opengl_missing", "system_library_missing", "extension_for_another_torch"),
    *("python_built_without_module", "hub_out_of_reach", "gated_model", "transformers_too_old", "called_exit"),
    *("shared_memory_full", "read_only_file_system", "too_many_threads"),
}


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.rule)
def test_a_known_failure_gets_its_cause_and_advice(run_model, tmp_path, case):
    found = run_model(case.model, tmp_path)
    kind = case.kind or (Kind.LOAD_ERROR if case.model.body is None else Kind.HANDLER_ERROR)
    assert (found.rule, found.outlook, found.kind) == (case.rule, case.outlook, kind), found.cause
    assert case.cause in found.cause and "\x1b" not in found.cause
    assert case.advice in found.advice
    assert "strict=False" not in found.advice
    if case.model.packaging != "archive":
        assert "--extra-files" not in found.advice and "--model-file" not in found.advice
    if case.model.facts.get("install_py_dep_per_model") == "true" or case.model.packaging == "sagemaker":
        assert "install_py_dep_per_model" not in found.advice


@pytest.mark.parametrize("case", [case for case in CASES if case.fix], ids=lambda case: case.rule)
def test_the_model_works_once_the_advice_is_followed(run_model, tmp_path, case):
    assert run_model(case.fixed(), tmp_path) is None


def test_every_rule_has_a_case_and_a_fix():
    names = {rule.name for rule in RULES} - NEED_A_SERVER
    assert names - {case.rule for case in CASES} == set()
    assert names - {case.rule for case in CASES if case.fix} - NO_FIX_HERE == set()
