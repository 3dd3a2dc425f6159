"""Time each page of the dashboard on a market that is being served: python benchmarks/dashboard.py [--key KEY]

The arguments go to `piecework dashboard`. Each figure is the median of 21 requests, from sending to the last byte.
"""

import re
import statistics
import subprocess
import sys
import time

import httpx


def piecework(*arguments: str) -> str:
    return subprocess.check_output([sys.executable, "-m", "piecework", *arguments], text=True).strip()


def median_ms(http: httpx.Client, url: str, **headers: str) -> float:
    times = []
    for _ in range(21):
        started = time.perf_counter()
        http.get(url, headers=headers).raise_for_status()
        times.append(time.perf_counter() - started)
    return 1000 * statistics.median(times)


def main() -> None:
    login, _, code = piecework("dashboard", "--read-only", *sys.argv[1:]).partition("#")
    root = login.removesuffix("/login")
    with httpx.Client(timeout=60) as http:
        http.post(login, data={"code": code})

        def first(pattern: str, path: str) -> str:
            return next(iter(re.findall(pattern, http.get(root + path).text)), "")

        job, task = int(first(r"/jobs/(\d+)", "/jobs")) // 2, first(r"/tasks/(\d+)", "/tasks?state=completed")
        kind, worker = first(r"jobs\?kind=([^\"]+)", f"/jobs/{job}"), first(r"/keys/(\w+)", "/workers")
        pages = {
            "overview": "",
            "jobs": "/jobs",
            "jobs, half way down": f"/jobs?before={job}",
            "jobs by kind and worker": f"/jobs?kind={kind}&worker={worker}",
            "jobs by filters that match none": f"/jobs?kind={kind}&queue=default&creator={worker}",
            "one job": f"/jobs/{job}",
            "tasks": "/tasks",
            **({"one task": f"/tasks/{task}"} if task else {}),
            "workers": "/workers",
            "creators": "/creators",
            "one key": f"/keys/{worker}",
            "search": f"/search?q={kind}",
            "review": "/review",
        }
        for name, path in pages.items():
            print(f"{name:32}{median_ms(http, root + path):7.1f} ms")
        shown = {"piecework-shown": first(r'data-position="(\d+)"', "")}
        print(f"{'a poll that finds no change':32}{median_ms(http, root, **shown):7.1f} ms")
        scraper, metrics = f"Bearer {piecework('metrics-token')}", root.removesuffix("dashboard") + "metrics"
        print(f"{'/metrics':32}{median_ms(http, metrics, authorization=scraper):7.1f} ms")


if __name__ == "__main__":
    main()
