"""Try many generated models: python -m tests.generated FIRST STOP [wrapper]

They are converted, or with "wrapper", trained through `SpatialParallel`.
"""

import logging
import sys
import time
from collections import Counter

import jax

import tests.conftest  # noqa: F401  It sets up the devices.
from tests.generated import trial, wrapped

jax.config.update("jax_disable_most_optimizations", True)
jax.config.update("jax_enable_compilation_cache", False)
logging.getLogger("jaxseg").setLevel(logging.ERROR)
is_wrapped = sys.argv[3:] == ["wrapper"]
counts = Counter()
for seed in range(int(sys.argv[1]), int(sys.argv[2])):
    start = time.process_time()
    try:
        verdict, detail = (wrapped if is_wrapped else trial).trial(seed)
    except Exception as error:
        verdict, detail = "crashed", repr(error)
    counts[verdict] += 1
    took = time.process_time() - start
    names = wrapped.names_for(seed) if is_wrapped else trial.build(seed).names
    print(f"{seed} {verdict} {took:.0f}s {'+'.join(names)} {detail[:400]}", flush=True)
print(dict(counts))
sys.exit(bool(counts["wrong"] or counts["crashed"]))
