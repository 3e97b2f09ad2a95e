import subprocess
import sys


def test_without_gym_the_import_says_what_to_install():
    script = "import sys; sys.modules['nemo_gym'] = None; import rollstitch.capture.nemo_gym"
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    last_line = result.stderr.splitlines()[-1]
    assert last_line.startswith("ImportError: rollstitch.capture.nemo_gym needs NeMo Gym")
    assert "pip install nemo-gym" in last_line
