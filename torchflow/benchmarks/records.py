"""Saved results: a JSON list of records for each task, merged by implementation."""

import fcntl
import json
import os
from pathlib import Path
from typing import Any

from torchflow.errors import InputError
from torchflow.io.files import open_atomic

Record = dict[str, Any]  # every implementation's result on one input, of one size, on one device
CONDITIONS = "machine", "settings"  # a result has its own where they differ from its record's


def get_record_key(record: Record) -> tuple[str, int, str]:
    return record["input"], record["size"], record["device"]


def load_records(path: Path) -> list[Record]:
    """Return the records in the file `path`, or none if it does not exist."""
    try:
        records = json.loads(path.read_bytes())
        if not isinstance(records, list):
            raise TypeError("expected a list")
        for record in records:
            get_record_key(record), [each["status"] for each in record["implementations"].values()]
    except FileNotFoundError:
        return []
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise InputError(f"{path} does not hold benchmark records ({error!r})") from None
    return records


def save_record(task: str, record: Record, directory: Path) -> None:
    """Merge `record` into `directory`/`task`.json, atomically and safely beside other runs."""
    path, descriptor = directory / f"{task}.json", os.open(directory, os.O_RDONLY)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX)
        records = {get_record_key(each): each for each in load_records(path)}
        key = get_record_key(record)
        records[key] = _merge_records(records[key], record) if key in records else record
        with open_atomic(path) as stream:
            stream.write(("[\n" + ",\n".join(map(json.dumps, records.values())) + "\n]\n").encode())
    finally:
        os.close(descriptor)


def find_saved_results(task: str, record: Record, directory: Path) -> dict[str, Record]:
    """Return the measurements that were made under the conditions of `record`, on any date."""

    def get_conditions(source: Record) -> tuple[Any, ...]:
        return source["machine"] | {"date": None}, source.get("settings")

    return {
        name: {field: value for field, value in result.items() if field not in CONDITIONS}
        for saved in load_records(directory / f"{task}.json")
        if get_record_key(saved) == get_record_key(record)
        for name, result in saved["implementations"].items()
        if result["status"] in ("ok", "timeout")
        and get_conditions(saved | result) == get_conditions(record)
    }


def _merge_records(old: Record, new: Record) -> Record:
    """Return `new` plus the other results of `old`, with their conditions where those differ."""
    implementations = {}
    for name, result in old["implementations"].items():
        fields = {field: old.get(field) for field in CONDITIONS} | result
        implementations[name] = {
            field: value
            for field, value in fields.items()
            if field not in CONDITIONS or value != new.get(field)
        }
    for name, result in new["implementations"].items():
        # A baseline that is not installed does not replace a saved result.
        if result["status"] != "missing" or name not in implementations:
            implementations[name] = result
    return new | {"implementations": implementations}
