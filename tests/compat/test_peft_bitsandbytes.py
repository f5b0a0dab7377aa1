import subprocess
import sys

SCRIPT = """
import sys, peft, torch
from launcher.compat.peft_bitsandbytes import only_if_imported

def adapt():
    model = torch.nn.Sequential(torch.nn.Linear(1, 1))
    peft.get_peft_model(model, peft.LoraConfig(target_modules="0"))

with only_if_imported():
    adapt()
try:
    adapt()
except ImportError as error:
    print(error)
"""


def test_peft_imports_bitsandbytes_only_outside_the_block(tmp_path):
    (tmp_path / "bitsandbytes.py").write_text("raise ImportError('it was imported')")
    done = subprocess.run(
        [sys.executable, "-c", f"import sys; sys.path.insert(0, {str(tmp_path)!r}){SCRIPT}"],
        capture_output=True,
        text=True,
    )
    assert (done.returncode, done.stdout) == (0, "it was imported\n"), done.stderr
