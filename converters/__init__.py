"""This package holds everything that depends on a file format."""

import os

from converters.threads import spin_settings

# These libraries report usage unless told otherwise, and read the setting when first imported.
os.environ.update(
    HF_HUB_DISABLE_TELEMETRY="1",
    NNCF_CI="1",
    OPENVINO_TELEMETRY_OPTOUT="1",
    ORT_DISABLE_TELEMETRY="1",
)
os.environ.update(spin_settings())
