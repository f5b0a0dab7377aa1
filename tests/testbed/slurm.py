"""Slurm and munge from the Debian suite that has the version."""

from tests.testbed import cache, debian

SUITES = {"22.05": "bookworm", "24.11": "trixie", "newest": "sid"}
PACKAGES = "slurmctld slurmd slurm-client slurmdbd slurm-wlm-mysql-plugin munge patchelf"
PROGRAMS = (
    "munged sacct sacctmgr salloc sattach sbatch sbcast scancel scontrol scrontab sdiag sinfo "
    "slurmctld slurmd slurmdbd slurmstepd sprio squeue srun sshare sstat"
)


def installed(version):
    """A folder with the programs in `commands`, and their `plugins`."""

    def build(folder):
        debian.unpack(SUITES[version], PACKAGES.split(), folder)
        plugins = debian.libraries(folder) / "slurm-wlm"
        (folder / "plugins").symlink_to(plugins)
        (commands := folder / "commands").mkdir()
        for name in PROGRAMS.split():
            paths = [*folder.glob(f"usr/*bin/{name}"), *folder.glob(f"usr/*bin/{name}-wlm")]
            for path in filter(debian.is_binary, paths):
                path.rename(commands / name)
        debian.relocate(folder, list(commands.iterdir()), plugins)
        found = cache.output_of(commands / "slurmctld", "-V")
        assert version == "newest" or version in found, f"{SUITES[version]} has {found}"

    return cache.built(f"slurm-{version}", (SUITES[version], PACKAGES, PROGRAMS), build)
