"""The machine's limits, and native crashes."""

from stoker.domain.incident import Kind, Outlook
from stoker.policy.diagnosis.rule import Rule

_MORE_SHARED_MEMORY = "Enlarge /dev/shm (docker run --shm-size), or use no DataLoader processes (num_workers=0)."

RULES = [
    Rule(
        "allocation_refused",
        errors=[
            r"DefaultCPUAllocator: (?:can't allocate|not enough) memory: you tried to allocate (?P<size>\d+ bytes)",
            r"MemoryError: Unable to allocate (?P<size>[\d.]+ \w+)",
            r"^(?:_Array)?MemoryError\b",
            r"std::bad_alloc",
            r"OSError: \[Errno 12\]",
        ],
        output=[r"std::bad_alloc"],
        kind=Kind.OUT_OF_MEMORY,
        outlook=Outlook.TRANSIENT,
        cause=["The worker is out of memory: an allocation was refused.", "It asked for {size}."],
        advice=["Limit the size of inputs and batches, or give the server more memory."],
    ),
    Rule(
        "shared_memory_full",
        errors=[
            r"DataLoader worker .{0,40}is killed by signal: Bus error",
            r"unable to (?:allocate shared memory|write to file </torch_)",
            r"No space left on device: '/dev/shm/",
        ],
        output=[r"Unexpected bus error encountered in worker"],
        outlook=Outlook.POISONED,
        cause=["Shared memory ran out. Docker gives /dev/shm 64 MB by default.", "It has {shared_memory}."],
        advice=[_MORE_SHARED_MEMORY],
    ),
    Rule(
        "disk_full",
        errors=[r"No space left on device", r"Disk quota exceeded", r"inline_container\.cc:\d+\] \. unexpected pos"],
        outlook=Outlook.TRANSIENT,
        cause=["A write failed because the disk is full.", "{free_disk}."],
        advice=["Clear the volume, or point TMPDIR and the libraries' caches (HF_HOME, TORCH_HOME) at a larger one."],
    ),
    Rule(
        "too_many_open_files",
        errors=[r"Too many open files(?! in system)"],
        outlook=Outlook.POISONED,
        cause=["The worker has too many open files.", "It has {open_files} open.", "The limit is {open_files_limit}."],
        advice=["Close files and sockets after each request, or raise ulimit -n. A fresh worker only buys time."],
    ),
    Rule(
        "broken_pool",
        errors=[
            r"^Broken(?:Process|Thread)Pool\b",
            r"^RuntimeError: cannot schedule new futures after shutdown",
        ],
        facts={"object_is": "(?!local pool)"},
        outlook=Outlook.POISONED,
        cause=["The handler's pool of processes or threads has broken or been shut down, and takes no more work."],
        advice=["Find what ended the pool, often a crash or a lack of memory. A fresh worker starts a new one."],
    ),
    Rule(
        "too_many_threads",
        errors=[r"^RuntimeError: can't start new thread"],
        outlook=Outlook.POISONED,
        cause=["The system refused the worker another thread."],
        advice=["Reuse one pool of threads, or raise the limit on processes (ulimit -u, docker run --pids-limit)."],
    ),
    Rule(
        "read_only_file_system",
        errors=[r"Read-only file system(?:: '(?P<path>[^']{1,300})')?"],
        cause=["The model's code tried to write to a read-only file system.", "The path is {path}."],
        advice=["Point HF_HOME, TORCH_HOME or TMPDIR at a writable volume."],
    ),
    Rule(
        "bus_error",
        signals=["SIGBUS"],
        outlook=Outlook.POISONED,
        cause=["That happens when /dev/shm is full, or when a memory-mapped file is cut short while in use."],
        advice=[_MORE_SHARED_MEMORY, "Never overwrite a weights file in place."],
    ),
    Rule(
        "illegal_instruction",
        signals=["SIGILL"],
        cause=["A binary uses instructions that this CPU or emulator lacks.", "It happened in the package {package}."],
        advice=["Install a build of that package for this CPU, or run on the kind of machine that it was built for."],
    ),
    Rule(
        "native_crash",
        signals=["SIGSEGV", "SIGABRT", "SIGFPE"],
        outlook=Outlook.POISONED,
        cause=["The fault is in native code.", "Python was in the package {package}."],
        advice=["The stack and any last output show which call failed. Try the same input on that call alone."],
    ),
]
