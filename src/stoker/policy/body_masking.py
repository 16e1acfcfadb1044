"""Keeps request bodies out of what is written to disk.

An exception's text can quote this request or an earlier one, in any encoding, so searching it for the body is not
enough. Instead a word is kept only if it is known to come from elsewhere: from the source lines of the traceback, or
from the ordinary vocabulary of error messages. The rest becomes "…".
"""

import re
from collections.abc import Sequence
from dataclasses import replace

from stoker.domain.incident import Evidence, Fault, Incident
from stoker.policy.diagnosis import diagnose
from stoker.policy.diagnosis.values import FINDINGS, LOADING

_GAP = "…"
_BYTES_SEARCHED = 256_000
_MAX_NUMBERS = 6
_WORD = re.compile(r"\w+")
_TOKEN = re.compile(r"\w+|[^\w\s]|\s+")
_GAPS = re.compile(rf"{_GAP}(?:\W*{_GAP})+")
_SUBSCRIPT = re.compile(r"\[[^\]]*\]?")
_SMALL_NUMBER = re.compile(r"\d{1,3}|\d{1,5}x\d{1,5}")
_PUNCTUATION = frozenset(" \n.,:;'\"`()[]{}<>=+-*/!?%|")
# Written by Stoker or taken from the host, never from a body.
_PLAIN_FACTS = frozenset(
    """
    architectures archive_files batch_size census error gpu gpu_check grown_bytes hub_offline
    install_py_dep_per_model installed library limit module_file nearest_file open_files open_files_limit python
    raised_in reason request_ids requirements result_type returned_length returned_type shared_memory size
    timeout_seconds timeout_setting weights_bytes weights_format worker max_worker_memory rank requests status
    new_version old_version share underlying_incident
    """.split()  # noqa: SIM905
).union(FINDINGS)
_VOCABULARY = frozenset(
    """
    a access after allocate allowed already an and application are argument arguments array as assertion assignment at
    attribute axis base batch be been before between body bool bounds broadcast broken but by byte bytearray bytes call
    callable can cannot channels char character closed codec column concatenate connection convert could cpu cuda data
    decode defined delimiter denied depth device dict dim dimension dimensions directory division does domain double
    dtype empty encode encountered end enough equal errno error exceeded exist expected expecting failed false file
    float float16 float32 float64 for form format found from function gib given got greater half has have illegal image
    in index indices input instance instances int int32 int64 integer integers into invalid is item items iterable json
    key keyword kib large len length less line list literal local long many match math maximum memory mib mismatch
    missing module multiplied must name named ndarray no non none nonetype not number numpy object octet of on only
    open operand operands operation or out overflow peer permission pipe plain position positional range read real
    recursion refused required reset result same scalar self sequence serializable shape shapes should singleton size
    slices small start str stream string subscriptable such support supported t takes tensor tensors text than that tib
    the timed timeout to together too torch true tuple type types unable unexpected unhashable unknown unpack
    unsupported utf valid value values variable was were with without write zero
    """.split()  # noqa: SIM905
)


def without_bodies(incident: Incident, fault: Fault, bodies: Sequence[bytes]) -> Incident:
    """A copy of the incident. A worker that is still loading has seen no request, so there nothing is removed."""
    if fault.phase in LOADING:
        return replace(incident)
    evidence = fault.evidence
    mask = _Mask(evidence, bodies)
    memory = evidence.memory
    if memory:  # a cache's keys are often requests
        memory = replace(memory, holders=[replace(h, path=_SUBSCRIPT.sub(f"[{_GAP}]", h.path)) for h in memory.holders])
    facts = {name: value if name in _PLAIN_FACTS else mask(value) for name, value in evidence.facts.items()}
    evidence = replace(evidence, facts=facts, memory=memory)
    diagnosis = fault.diagnosis or diagnose(replace(fault, evidence=evidence), mask)
    exceptions = [replace(raised, message=mask(raised.message)) for raised in evidence.exceptions]
    evidence = replace(evidence, exceptions=exceptions, output=[])
    return replace(incident, cause=diagnosis.cause, advice=diagnosis.advice, evidence=evidence)


class _Mask:
    def __init__(self, evidence: Evidence, bodies: Sequence[bytes]) -> None:
        code = [raised.type for raised in evidence.exceptions]
        code += [f"{f.function} {f.source}" for raised in evidence.exceptions for f in raised.frames]
        self._in_code = set(_WORD.findall(" ".join(code).lower()))
        share = _BYTES_SEARCHED // max(len(bodies), 1)
        sample = b" ".join(body[:share] for body in bodies).decode(errors="replace")
        self._in_bodies = set(_WORD.findall(sample.lower()))

    def __call__(self, text: str) -> str:
        tokens = _TOKEN.findall(text)
        # A few small numbers are sizes and positions. Many are somebody's data.
        numbers_are_few = sum(token[0].isdigit() for token in tokens) <= _MAX_NUMBERS
        return _GAPS.sub(
            _GAP, "".join(token if self._keeps(token.lower(), numbers_are_few) else _GAP for token in tokens)
        )

    def _keeps(self, token: str, numbers_are_few: bool) -> bool:
        if token.isspace() or token in _PUNCTUATION or token in self._in_code:
            return True
        harmless = token in _VOCABULARY or (numbers_are_few and bool(_SMALL_NUMBER.fullmatch(token)))
        return harmless and token not in self._in_bodies
