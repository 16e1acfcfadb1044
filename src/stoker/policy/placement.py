"""Which GPUs and how many threads a worker gets."""

from collections.abc import Mapping, Sequence

from stoker.domain.spec import Tuning

_THREAD_VARIABLES = ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS")


def allowed_gpus(tuning: Tuning, visible: int) -> list[int]:
    if tuning.device_type == "cpu":
        return []
    # As in TorchServe, one id that is out of range voids the list.
    if tuning.device_ids and all(0 <= gpu < visible for gpu in tuning.device_ids):
        return list(tuning.device_ids)
    return list(range(visible))


def choose_gpus(
    allowed: Sequence[int], count: int, own_use: Mapping[int, int], all_use: Mapping[int, int]
) -> list[int]:
    """The least used, which is in turn at first and sends a replacement to the GPU that was freed."""
    return sorted(allowed, key=lambda gpu: (own_use.get(gpu, 0), all_use.get(gpu, 0)))[:count]


def thread_variables(environment: Mapping[str, str], cpus: int, processes: int, chosen: int = 0) -> dict[str, str]:
    """The model's `chosen` count, else a process's share of the CPUs.

    Workers that each take every core run several times slower.
    """
    if chosen:
        return dict.fromkeys(_THREAD_VARIABLES, str(chosen))
    if any(environment.get(name) for name in _THREAD_VARIABLES):
        return {}
    return dict.fromkeys(_THREAD_VARIABLES, str(max(1, cpus // max(1, processes))))
