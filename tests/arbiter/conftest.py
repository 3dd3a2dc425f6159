from tests.worker.conftest import harness, worker_host

__all__ = ["harness", "worker_host"]
