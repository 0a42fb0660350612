"""Settings for all tests. Those of Ray and PyTorch are skipped where these are not installed."""

import os

os.environ.update(
    ORT_DISABLE_TELEMETRY="1", RAY_USAGE_STATS_ENABLED="0", HF_HUB_DISABLE_TELEMETRY="1"
)
# On any system, this keeps a local cluster on the loopback interface.
os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"
