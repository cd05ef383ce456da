import math
import subprocess
import sys

import pytest

from protocol.training.config import InnerConfig, LocalConfig, RateSchedule


@pytest.mark.parametrize(
    ("schedule", "shares"),
    [
        (RateSchedule(), [1, 1, 1]),
        (RateSchedule(warmup_rounds=4), [0.25, 0.5, 0.75, 1, 1]),
        (RateSchedule(2, "linear", 4, 0.2), [0.5, 1, 0.8, 0.6, 0.4, 0.2, 0.2]),
        (RateSchedule(0, "cosine", 3, 0.0, hold_rounds=2), [1, 1, 0.75, 0.25, 0, 0]),
    ],
)
def test_the_rate_warms_up_holds_and_decays_by_round(schedule, shares):
    assert [schedule.share(round + 1) for round in range(len(shares))] == pytest.approx(shares)


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        (InnerConfig, {"optimizer": "sgd"}),
        (InnerConfig, {"learning_rate": 0}),
        (InnerConfig, {"learning_rate": math.nan}),
        (InnerConfig, {"betas": (0.9, 1.0)}),
        (InnerConfig, {"betas": (0.9,)}),
        (InnerConfig, {"clip_norm": 0.0}),
        (InnerConfig, {"batch_size": 0}),
        (InnerConfig, {"batch_size": 2**16, "sequence_length": 2**16}),
        (RateSchedule, {"decay": "cosine"}),
        (RateSchedule, {"final_share": 2}),
        (LocalConfig, {"micro_batch": 0}),
    ],
)
def test_a_bad_setting_is_named_with_its_cure(kind, settings):
    with pytest.raises(ValueError, match=rf"{next(iter(settings))}.*; (choose|give)"):
        kind(**settings)


def test_settings_estimates_and_manifests_need_no_torch():
    modules = ", ".join(f"protocol.training.{name}" for name in ("config", "memory", "data.shards"))
    code = f"import sys, {modules}; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0
