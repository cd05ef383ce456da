"""Verdicts: a pure function of the seal, and of what this validator's own requests met with."""

from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field

from protocol.base.interfaces import Neuron
from protocol.base.reasons import Cause, Code
from protocol.base.schema import as_reason
from protocol.messages import Member, Seal, Status, Verdict
from validator.admission import Announcement

_JUST_REGISTERED = Cause(Code.JUST_REGISTERED, "it registered after the probe")


@dataclass(frozen=True)
class Observations:
    announcements: Mapping[str, Announcement]
    probes: Mapping[str, str | None]
    """For each hotkey, why the liveness probe failed; None if it was answered."""
    reducers: Mapping[str, Cause | None]
    """For each reducer that we could check, what it did wrong; None if nothing."""
    validators: Collection[str]
    followers: Collection[str]
    """The validators that showed us the round's seal as their head."""
    upheld: Mapping[str, int] = field(default_factory=dict)
    """The claims of those whom the seal leaves out, although they have done their part."""
    outvoted: Mapping[str, str] = field(default_factory=dict)
    """For each coordinator whose seal or anchor did not count because it was false, why."""
    silent: Collection[str] = ()
    """The members that still had work, and were in no last sync after the boundary."""
    shunning: Mapping[str, tuple[Collection[str], bool]] = field(default_factory=dict)
    """For each reducer, whom it kept leaving out, and whether those are most of the others."""

    @classmethod
    def missed(cls, hotkeys: Iterable[str]) -> "Observations":
        """Of a validator that has lost what it saw of the round."""
        cut_off = Cause(Code.NOT_CHECKED, "it was cut off before it had judged the round")
        return cls({}, dict.fromkeys(hotkeys, cut_off), {}, (), ())


def judge(neurons: Iterable[Neuron], seal: Seal, seen: Observations) -> list[Verdict]:
    members = {member.hotkey: member for member in seal.roster}
    # If not one of several reducers got through, the fault is likelier ours than all of theirs.
    reducers = seen.reducers
    if len(reducers) > 1 and None not in reducers.values():
        reducers = {key: e for key, e in reducers.items() if e and e.code is Code.FALSE_SUM}
    verdicts = []
    for neuron in sorted(neurons, key=lambda neuron: neuron.uid):
        hotkey, member = neuron.hotkey, members.get(neuron.hotkey)
        status, code, reason = (
            _of_member(member, reducers, seen) if member else _of_other(neuron, seal, seen)
        )
        _, shuns_most = seen.shunning.get(hotkey, ((), False))
        rejection = None if hotkey in seen.upheld else seal.rejection_of(hotkey)
        verdicts.append(
            Verdict(
                uid=neuron.uid,
                hotkey=hotkey,
                registered_at=neuron.registered_at,
                status=status,
                reason=as_reason(reason),
                code=code,
                merged=member is not None,
                reduced=member is not None
                and member.reduced
                and not (reducers.get(hotkey) or shuns_most),
                rejected=rejection is not None and rejection.screened_out,
                tokens=_merged_tokens(member) if member else seen.upheld.get(hotkey, 0),
            )
        )
    return verdicts


def _merged_tokens(member: Member) -> int:
    return max(round(member.tokens * member.share), 1)


def _of_member(
    member: Member, reducers: Mapping[str, Cause | None], seen: Observations
) -> tuple[Status, str, str]:
    if problem := reducers.get(member.hotkey):
        return Status.FAIL, problem.code, problem
    probe = seen.probes.get(member.hotkey)
    is_ours = isinstance(probe, Cause) and probe.code is Code.NOT_CHECKED
    if member.hotkey in seen.silent and probe and not is_ours:
        return Status.FAIL, Code.NOT_SERVED, f"it announced, and then fell silent: {probe}"
    reduced = ", and it served as a reducer" if member.reduced else ""
    shunned, are_most = seen.shunning.get(member.hotkey, ((), False))
    if are_most:
        reduced = "; as a reducer it left out most of the others, and earns no bonus"
    elif shunned:
        names = ", ".join(hotkey[:8] for hotkey in shunned)
        reduced = f"; as a reducer it kept leaving out {names}, whom other reducers took"
    return Status.SUCCESS, Code.MERGED, f"its contributions were merged{reduced}"


def _of_other(neuron: Neuron, seal: Seal, seen: Observations) -> tuple[Status, str, str]:
    hotkey = neuron.hotkey
    announcement = seen.announcements.get(hotkey)
    if (false := seen.reducers.get(hotkey)) and false.code is Code.FALSE_SUM:
        return Status.FAIL, false.code, false
    if hotkey in seen.upheld:
        return (
            Status.SUCCESS,
            Code.LEFT_OUT,
            "the coordinator left it out, but this validator saw it do its part, and pays it",
        )
    if lie := seen.outvoted.get(hotkey):
        return Status.FAIL, Code.OUTVOTED, f"a validator that was outvoted: {lie}"
    if rejection := seal.rejection_of(hotkey):
        return Status.FAIL, rejection.code, rejection.reason
    if hotkey in seal.unseated:
        return (
            Status.NON_PARTICIPATING,
            Code.NO_SEAT,
            "it announced, but more joined than the roster seats",
        )
    if isinstance(announcement, Cause):
        return Status.FAIL, announcement.code, announcement
    if announcement:
        return (
            Status.NON_PARTICIPATING,
            Code.MISSED_COORDINATOR,
            "its manifest reached us, but not the coordinator in time",
        )
    if hotkey == seal.hotkey:
        return Status.SUCCESS, Code.SEALED, "a validator that sealed the round"
    if hotkey in seen.followers:
        return Status.SUCCESS, Code.FOLLOWED, "a validator that followed the round"
    if neuron.owns_subnet:
        return Status.NON_PARTICIPATING, Code.OWNER, "it is the subnet owner's, and runs no node"
    if problem := seen.probes.get(hotkey, _JUST_REGISTERED):
        code = problem.code if isinstance(problem, Cause) else Code.NO_ANSWER
        if code is Code.NOT_CHECKED:
            return Status.NON_PARTICIPATING, code, f"this validator's own machine failed: {problem}"
        return Status.NOT_ALIVE, code, f"no answer to the liveness probe: {problem}"
    if hotkey in seen.validators:
        return (
            Status.NON_PARTICIPATING,
            Code.NOT_FOLLOWING,
            "a validator that is alive, but did not follow the round",
        )
    return Status.NON_PARTICIPATING, Code.NO_MANIFEST, "it is alive, but announced no manifest"
