"""`stoker stack`."""

import linecache
from json import dumps
from urllib.parse import quote

from stoker.cli.flags import JournalFlag, ServerConfigFlag
from stoker.cli.running import ask, journal_folder
from stoker.domain.errors import StokerError


def stack(model: str, /, *, json: bool = False, config: ServerConfigFlag = None, journal: JournalFlag = None) -> None:
    """Show what each worker of a model is doing right now.

    Run it in the server's working directory. Example: `stoker stack resnet`

    Parameters
    ----------
    model
        NAME, or NAME/VERSION.
    json
        Print JSON.
    """
    folder = journal_folder(config, journal)
    workers = ask(folder, f"/stacks/{quote(model)}")
    if workers is None:
        raise StokerError(
            f"No running server was found through {folder}.", "Run this in its folder, or pass --journal."
        )
    if json:
        print(dumps(workers, indent=2))
        return
    if not workers:
        print(f"{model} has no workers.")
    for worker, threads in workers.items():
        if not threads:
            print(f"{worker}: no answer; it is starting, stopped, or stuck in the kernel")
        for thread, frames in threads.items():
            print(f"{worker}, {thread}:" + ("" if frames else " waiting for a request"))
            for frame in frames:
                print(f'  File "{frame["file"]}", line {frame["line"]}, in {frame["function"]}')
                if source := linecache.getline(frame["file"], frame["line"]).strip():
                    print(f"    {source}")
