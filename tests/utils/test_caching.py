import pickle
from dataclasses import replace

from rtbcore import Log
from rtbcore.utils.caching import cache_on_instance


def test_cache_on_instance_calls_once_for_each_object_and_not_for_copies():
    calls = []

    @cache_on_instance
    def count_rows(log):
        calls.append(log)
        return len(log)

    log = Log.of([0.1, 0.2], [1, 2], [0, 1])
    assert [count_rows(log), count_rows(log), len(calls)] == [2, 2, 1]
    for other in (replace(log, scale=10), pickle.loads(pickle.dumps(log))):
        count_rows(other)
    assert len(calls) == 3
