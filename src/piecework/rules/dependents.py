"""Which live jobs come after which. It is only an index, and is rebuilt from the jobs."""

from piecework.protocol.records import Job


class Dependents(dict[int, set[int]]):
    """For each job that has any, the ids of the live jobs that come after it."""

    def add(self, job: Job) -> None:
        for earlier in job.after:
            self.setdefault(earlier, set()).add(job.id)

    def remove(self, job: Job) -> None:
        for earlier in set(job.after):
            self[earlier].remove(job.id)
            if not self[earlier]:
                del self[earlier]
