"""`python -m support.stand_in NUMBER` holds another card's kernels to rule B on Hopper, and prints which they were."""

import json
import sys
import tempfile
from pathlib import Path

from finback_kernels.gpu import launches
from registered.unit.worker.test_rounding_rules import forced_decode_error
from support.cards import stand_in_for
from support.widened import write_widened

if __name__ == "__main__":
    stand_in_for(int(sys.argv[1]))
    kernels = set()
    with tempfile.TemporaryDirectory() as folder, launches.watching(lambda name, variant: kernels.add(name)):
        error = forced_decode_error("cuda", model_path=write_widened(Path(folder)))
    print(json.dumps({"median_error": error, "kernels": sorted(kernels)}))
