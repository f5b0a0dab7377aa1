import subprocess
import sys

SCRIPT = """
import sys
sys.path.insert(0, sys.argv[1])
from launcher.compat import needless
needless.import_transformers()
import peft, torch, transformers
assert "scipy" not in sys.modules and transformers.utils.is_scipy_available()

def adapt():
    model = torch.nn.Sequential(torch.nn.Linear(1, 1))
    peft.get_peft_model(model, peft.LoraConfig(target_modules="0"))

with needless.without_bitsandbytes():
    adapt()
try:
    adapt()
except ImportError as error:
    print(error)
"""


def test_scipy_and_bitsandbytes_are_passed_over_and_found_again_afterwards(tmp_path):
    (tmp_path / "scipy.py").touch()
    (tmp_path / "bitsandbytes.py").write_text("raise ImportError('it was imported')")
    done = subprocess.run([sys.executable, "-c", SCRIPT, tmp_path], capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (0, "it was imported\n"), done.stderr
