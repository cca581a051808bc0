"""Model execution: compiles a bundle's graphs for a device, runs them, and holds the KV cache.

This is the only package that imports ONNX Runtime.
"""

import os

# Unless this is set before it is imported, ONNX Runtime sends telemetry to its vendor. It is set
# here because a package's __init__.py runs before any of its modules.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
