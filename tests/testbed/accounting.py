"""Slurm's database: MariaDB and slurmdbd on the login node."""

import shlex
import shutil

from tests.testbed import cache, debian

SUITE, PACKAGES = "bookworm", "mariadb-server-core mariadb-client-core libmariadb3 patchelf"
SMALL = ("--innodb-log-file-size=8M", "--innodb-buffer-pool-size=64M", "--user=root")
USERS = "root,nobody"


def installed():
    """A folder with MariaDB, and with the `data` of a new server."""

    def build(folder):
        debian.unpack(SUITE, PACKAGES.split(), folder)
        programs = [folder / "usr/sbin/mariadbd", folder / "usr/bin/my_print_defaults"]
        debian.relocate(folder, programs)
        places = (f"--basedir={folder}/usr", f"--datadir={folder}/data")
        install = (folder / "usr/bin/mariadb-install-db", "--no-defaults", "--force")
        cache.output_of(*install, *places, "--skip-name-resolve", "--skip-test-db", *SMALL)

    return cache.built("mariadb", (SUITE, PACKAGES, SMALL), build)


def settings(folder):
    """For slurm.conf."""
    return {
        "AccountingStorageType": "accounting_storage/slurmdbd",
        "AccountingStorageHost": "login",
        "AccountingStoragePass": folder / "munge" / "socket",
        "AccountingStorageEnforce": "associations,limits,qos",
        "AccountingStorageTRES": "gres/gpu",
    }


def start(cluster):
    """Start both servers, and enter the site's clusters, accounts and QoS."""
    _start_database(cluster)
    folder, site = cluster.folder, cluster.site
    own = {
        "DbdHost": "login",
        "SlurmUser": "root",
        "AuthInfo": f"socket={folder}/munge/socket",
        "PluginDir": folder / "plugins",
        "PidFile": folder / "slurmdbd.pid",
        "LogFile": folder / "slurmdbd.log",
        "StorageType": "accounting_storage/mysql",
        "StorageHost": "127.0.0.1",
        "StorageUser": "root",
    }
    if private := site.settings.get("PrivateData"):
        own["PrivateData"] = private
    (folder / "slurmdbd.conf").write_text("".join(f"{k}={v}\n" for k, v in own.items()))
    (folder / "slurmdbd.conf").chmod(0o600)
    # With the client library 3.4.10 of the newer suites, slurmdbd's queries may have no columns.
    client = debian.libraries(installed()) / "libmariadb.so.3"
    cluster.daemon("login", "slurmdbd", variables=[f"LD_PRELOAD={client}"])
    _wait_for_port(cluster, 6819, "slurmdbd")

    def manage(*words):
        cluster.run("sacctmgr", "--immediate", *words)

    for name in filter(None, (site.name, site.sister)):
        manage("add", "cluster", name)
    for name in site.qos.keys() - {"normal"}:
        manage("add", "qos", name)
    allowed = f"QOS={','.join({'normal', *site.qos})}"
    accounts = ",".join(["everyone", *site.accounts])
    manage("add", "account", accounts, allowed, "DefaultQOS=normal")
    manage("add", "user", USERS, f"Account={accounts}", "DefaultAccount=everyone")


def limit(cluster):
    """Set the limits. The database knows of GPUs only once a controller has told it."""
    for name, words in cluster.site.qos.items():
        if words:
            cluster.run(
                "sacctmgr", "--immediate", "modify", "qos", name, "set", *shlex.split(words)
            )


def _start_database(cluster):
    mariadb, data = installed(), cluster.folder / "database"
    shutil.copytree(mariadb / "data", data)
    server = [
        *(mariadb / "usr/sbin/mariadbd", "--no-defaults", f"--basedir={mariadb}/usr", *SMALL),
        *(f"--datadir={data}", f"--socket={data}/socket", f"--tmpdir={data}"),
        *("--skip-grant-tables", "--bind-address=127.0.0.1"),
        *("--debug-no-sync", "--innodb-flush-log-at-trx-commit=0", "--innodb-file-per-table=0"),
    ]
    cluster.hosts.daemon("login", "setsid", "--fork", *server)
    _wait_for_port(cluster, 3306, "MariaDB")


def _wait_for_port(cluster, port, what):
    listening = ("ss", "--no-header", "--listening", "--tcp", f"sport = :{port}")
    cluster.wait_for(lambda: cluster.run(*listening), what)
