import tempfile


def test_tasks_and_every_kind_of_actor_are_reached(engine):
    # Not under tmp_path, which is too long for the names of Ray's sockets.
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as directory:
        engine(SCRIPT, needs=["ray"], env={"RAY_TMPDIR": directory})


SCRIPT = """
import contextlib, psutil, ray
from workspaces.integrations.ray import setup_hook

def start(**options):
    from ray._private import accelerators, node

    # That process asks cloud metadata addresses even with the dashboard and statistics off.
    assert hasattr(node.Node, "start_api_server")
    node.Node.start_api_server = lambda *args, **kwargs: None
    # Ray looks for each kind whose number it is not told, and asks about TPUs over the network.
    none = dict.fromkeys(set(accelerators.get_all_accelerator_resource_names()) - {"GPU"}, 0)
    ray.init(
        address="local", _node_ip_address="127.0.0.1", include_dashboard=False, num_cpus=1,
        num_gpus=0, resources=none, object_store_memory=80 * MiB, **options
    )

class Plain:
    def __init__(self):
        self.made_in = where()
        self.kept = np.arange(1000)
        self.together = threading.Barrier(3)

    def report(self):
        return self.made_in, where(), self.kept.sum()

    def meet(self):
        self.together.wait(60)
        return threading.get_ident(), where()

    def stream(self):
        for _ in range(2):
            yield where()

    @staticmethod
    def static():
        return where()

    def fill(self, mib):
        return fill(mib)

class Awaiting:
    async def report(self):
        await asyncio.sleep(0.01)
        return where()

    async def stream(self):
        for _ in range(2):
            await asyncio.sleep(0)
            yield where()

    def plain(self):
        return where()

def run(function, *args):
    return ray.get(ray.remote(lambda: function(*args)).remote())

def main():
    configure(aggressiveness="urgent")
    start(runtime_env={"worker_process_setup_hook": setup_hook(memory_limit="16 MiB")})
    try:
        pid = run(os.getpid)
        assert run(where) == "ray" and run(configuration).aggressiveness == "urgent"
        assert "memory_limit is 16 MiB" in refusal(run, fill, 17)
        assert (run(np.arange, MiB) == np.arange(MiB)).all()
        assert run(os.getpid) == pid

        plain = ray.remote(Plain).remote()
        threaded = ray.remote(Plain).options(max_concurrency=3).remote()
        awaiting = ray.remote(Awaiting).remote()
        for actor in plain, threaded:
            refusal(ray.get, actor.fill.remote(17))
            assert ray.get(actor.report.remote()) == ("ray", "ray", 499500)
            assert ray.get(actor.static.remote()) == "ray"
        met = dict(ray.get([threaded.meet.remote() for _ in range(3)]))
        assert list(met.values()) == ["ray"] * 3
        calls = [awaiting.report.remote(), awaiting.report.remote(), awaiting.plain.remote()]
        assert ray.get(calls) == ["ray"] * 3
        for actor in plain, threaded, awaiting:
            assert ray.get(list(actor.stream.remote())) == ["ray"] * 2

        for process in [psutil.Process(), *psutil.Process().children(recursive=True)]:
            with contextlib.suppress(psutil.NoSuchProcess):
                for socket in process.net_connections():
                    assert socket.laddr.ip.removeprefix("::ffff:") in ("127.0.0.1", "::1"), socket
    finally:
        ray.shutdown()
"""
