"""The typed handlers of models that come with no code. Like any handler, they run only in workers.

`domain/tasks.py` lists them, and `store/pretrained.py` chooses one for a model.
"""

import os

# The libraries read these when they are imported. Progress bars would fill the log, and a server reports to nobody.
for _variable in ("HF_HUB_DISABLE_PROGRESS_BARS", "HF_HUB_DISABLE_TELEMETRY", "ORT_DISABLE_TELEMETRY"):
    os.environ.setdefault(_variable, "1")
