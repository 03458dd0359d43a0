"""Runs the unfinished jobs of a batch. Each rank takes the next chunk when it is idle."""

import hashlib
import uuid
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

from torchflow import distributed
from torchflow.cli.batch import legacy, sources
from torchflow.cli.batch.jobs import Job, Task, split_into_chunks
from torchflow.cli.batch.output_directory import OutputDirectory, Record
from torchflow.cli.error_reporting import classify_error
from torchflow.cli.inputs import parse_device
from torchflow.cli.options import BatchOptions
from torchflow.cli.report import Report
from torchflow.cli.request_batching import Request, RequestBatch
from torchflow.cli.terminal import track_jobs
from torchflow.distributed.ranks import (
    SharedCounter,
    all_gather_objects,
    get_rank_and_world_size,
    propagate_errors,
)
from torchflow.errors import InputError
from torchflow.io import GraphFile


def run_batch(task: Task, settings: BatchOptions) -> None:
    """Run all jobs. If any failed, raise `InputError` on rank 0 after writing the results."""
    with distributed.session(task.options.device and parse_device(task.options.device)) as device:
        task = replace(task, options=replace(task.options, device=str(device)))
        sources.clear_caches()
        jobs = propagate_errors(partial(_create_jobs, task, settings))
        directory = propagate_errors(partial(OutputDirectory, settings.out))
        is_main_rank = get_rank_and_world_size()[0] == 0
        if len(set(all_gather_objects(hashlib.sha256(repr(jobs).encode()).digest()))) > 1:
            raise InputError("the ranks see different inputs; give them all the same files")
        _check_shared_directory(settings.out)
        if is_main_rank:
            directory.results_path.unlink(missing_ok=True)  # it may be stale
        rows = settings.rows if settings.queries or settings.rows is not None else True
        worker, chunks = _Worker(task, jobs, directory, rows), split_into_chunks(jobs)
        chunk_counter, job_counter = SharedCounter(), SharedCounter()
        with track_jobs(task.function.__name__, len(jobs), enabled=is_main_rank) as update_progress:
            while (chunk_index := chunk_counter.add(1) - 1) < len(chunks):
                worker.run_chunk(chunks[chunk_index])
                update_progress(job_counter.add(len(chunks[chunk_index])))
            gathered = all_gather_objects((worker.outcomes, worker.counts))
    if is_main_rank:
        merged = {index: outcome for shard, _ in gathered for index, outcome in shard.items()}
        outcomes = [merged[index] for index in range(len(jobs))]
        directory.write_summary([j.source.name for j in jobs], [j.query for j in jobs], outcomes)
        counts = sum((counts for _, counts in gathered), Counter[str]())
        _print_summary(task, directory.results_path, outcomes, counts)


def _check_shared_directory(output_directory: Path) -> None:
    """Raise on every rank, unless all of them see a file that rank 0 creates."""
    rank, world_size = get_rank_and_world_size()
    if world_size == 1:
        return
    marker = output_directory / f".{all_gather_objects(uuid.uuid4().hex)[0]}.rank0"
    try:
        propagate_errors(lambda: marker.touch() if rank == 0 else None)
        is_visible = all_gather_objects(marker.exists())
    finally:
        marker.unlink(missing_ok=True)
    if not all(is_visible):
        raise InputError(
            f"--out is another directory on rank {is_visible.index(False)} than on rank 0; "
            "choose one that all ranks share"
        )


def _create_jobs(task: Task, settings: BatchOptions) -> list[Job]:
    arguments = settings.out, settings.queries, *task.arguments.values()
    skipped = {path.resolve() for path in arguments if isinstance(path, Path)}
    if any(path.resolve() == settings.out.resolve() for path in settings.inputs):
        raise InputError("--out is also an input; choose a separate output directory")
    queries = task.read_queries(settings.queries) if settings.queries else [{}]
    graphs = dict.fromkeys(
        s for path in settings.inputs for s in sources.find_sources(path, skipped)
    )
    if not graphs or not queries:
        raise InputError(f"the batch is empty: no {'query' if graphs else 'graph'} was found")
    return [Job(source, query) for source in graphs for query in queries]


def _print_summary(task: Task, path: Path, outcomes: list[Record], counts: Counter[str]) -> None:
    errors = [outcome["error"] for outcome in outcomes if "error" in outcome]
    summary = {"jobs": len(outcomes), "computed": len(outcomes) - counts["reused"] - len(errors)}
    summary |= {"reused": counts["reused"], "failed": len(errors)}
    Report(summary | {"results": str(path)} | counts).write_outputs({}, as_json=task.options.json)
    if errors:
        raise InputError(f"{len(errors)} of {len(outcomes)} jobs failed; the first: {errors[0]}")


@dataclass
class _Worker:
    """The state of one rank. `outcomes` maps the index of each job to its result or error."""

    task: Task
    jobs: Sequence[Job]
    output_directory: OutputDirectory
    rows: bool | None
    outcomes: dict[int, Record] = field(default_factory=dict)
    counts: Counter[str] = field(default_factory=Counter)  # of reused results, by summary key
    _cached_file: tuple[Hashable, GraphFile | Exception] | None = None

    def run_chunk(self, chunk: Sequence[int]) -> None:
        keys: dict[int, str] = {}
        batches: dict[Hashable, dict[int, Request]] = defaultdict(dict)
        for index in chunk:
            job, request = self.jobs[index], None
            with self._record_errors(index):
                keys[index] = self.task.compute_key(job, self.rows)
                if (stored_result := self.output_directory.find_result(keys[index])) is None:
                    request = self.task.create_request(job, partial(self._load_cached, job.source))
                    stored_result = self._find_legacy_result(job)
                if stored_result is not None:
                    self.outcomes[index], request = stored_result, None
                    self.counts["reused"] += 1
            if isinstance(request, Request):
                batches[request.batch_key][index] = request
            elif request is not None:
                self._save_result(index, keys[index], request)
        for batch in batches.values():
            for index, report in self._execute_batch(batch):
                self._save_result(index, keys[index], report)

    def _find_legacy_result(self, job: Job) -> Record | None:
        """Return the job's result from `legacy.VERSION`, if valid. Its file was just read."""
        file = self._cached_file and self._cached_file[1]
        if not (self.output_directory.has_legacy_results and isinstance(file, GraphFile)):
            return None
        key = self.task.compute_key(job, self.rows, is_legacy=True)
        if (result := self.output_directory.find_result(key)) is None:
            return None
        options = asdict(self.task.options) | self.task.parse_arguments(job)
        if not legacy.is_valid(self.task.function.__name__, options, job.source.path, file, result):
            return None
        self.counts[f"reused_from_{legacy.VERSION}"] += 1
        return result

    def _execute_batch(self, batch: dict[int, Request]) -> Iterator[tuple[int, Report]]:
        """Yield each job's report. Bisect a failing `batch` to attribute the error to one job."""
        reports = None
        with self._record_errors(*batch):
            reports = RequestBatch(list(batch.values())).compute_reports()
        if reports is not None:
            yield from zip(batch, reports, strict=True)
        elif len(batch) > 1:
            for half in (0, 1):
                yield from self._execute_batch(dict(list(batch.items())[half::2]))

    def _save_result(self, index: int, key: str, report: Report) -> None:
        """Save `report`. A write error is not recorded as a job failure, and ends the batch."""
        job = self.jobs[index]
        name = job.source.name | ({"query": job.query} if job.query else {})
        self.outcomes[index] = self.output_directory.save_result(key, name, report, rows=self.rows)

    def _load_cached(self, source: sources.Source, **arguments: Any) -> GraphFile:
        """Read `source` once for all of its queries, which are consecutive."""
        key = source, *arguments.items()
        if self._cached_file is None or self._cached_file[0] != key:
            self._cached_file = None  # frees its memory first
            try:
                self._cached_file = key, source.read_file(self.task.options, **arguments)
            except InputError as error:
                self._cached_file = key, error
        if isinstance(content := self._cached_file[1], Exception):
            raise content.with_traceback(None)
        return content

    @contextmanager
    def _record_errors(self, *indices: int) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            classified = classify_error(error)
            message = classified[0] if classified else f"{type(error).__name__}: {error}"
            self.outcomes |= {index: {"error": message} for index in indices}
