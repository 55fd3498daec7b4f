"""The fleet's one pacer. It exports the bid function, and then sets λ once a minute from the totals in Redis.

Its training log is simulated: put in your own. It stores nothing, so a restart takes the same command.
"""

import argparse
import sys
import time

import redis
from redis.backoff import NoBackoff
from redis.retry import Retry
from traffic import PROTOCOL, simulate_training_log

from bidders import Planner
from rtbcore import Pacer

UPDATE_INTERVAL_SECONDS = 60
REDIS_TIMEOUT_SECONDS = 10


def renew_lambda(pacer, client, now):
    """Update `pacer` from the totals in the Redis `client`, and publish its λ with the time `now`, in milliseconds."""
    transaction = client.pipeline().hgetall("totals").hvals("requests").lrange("sample", 0, -1).delete("sample")
    totals, request_counts, sample, _ = transaction.execute()
    lam = pacer.update(
        now,
        request_count=sum(map(int, request_counts)),
        impression_count=int(totals.get("impression_count", 0)),
        cost=int(totals.get("cost", 0)),
        value=float(totals.get("value", 0)),
        pctr_sample=list(map(float, sample)),
    )
    client.hset("pacing", mapping={"lambda": float(lam), "time": now, "budget": pacer.get_status()["budget"]})
    return lam


def generate_update_times():
    """Yield the wall clock's time in milliseconds, once per update interval."""
    while True:
        yield round(1000 * time.time())
        time.sleep(UPDATE_INTERVAL_SECONDS)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--redis-port", type=int, required=True, help="on loopback")
    parser.add_argument("--budget", type=int, required=True, help="in ticks")
    parser.add_argument("--end", type=int, required=True, help="of the flight, in milliseconds since 1970")
    parser.add_argument("--export", required=True, help="the file to write the bid function to")
    parser.add_argument("--simulated-clock", action="store_true", help="update at each time on standard input")
    options = parser.parse_args()

    pacer = Pacer(Planner(), simulate_training_log(), options.budget, protocol=PROTOCOL, end=options.end)
    pacer.export(options.export)
    client = redis.Redis(
        "127.0.0.1",
        options.redis_port,
        socket_timeout=REDIS_TIMEOUT_SECONDS,
        retry=Retry(NoBackoff(), 1),
        decode_responses=True,
    )
    print("Pacing with a simulated training log", flush=True)
    for now in map(int, sys.stdin) if options.simulated_clock else generate_update_times():
        try:
            print(f"time {now}: lambda {renew_lambda(pacer, client, now)}", flush=True)
        except redis.RedisError as error:
            print(f"time {now}: lambda not renewed: {error}", flush=True)


if __name__ == "__main__":
    main()
