"""A trained policy and its file: safetensors, with a JSON record in the header. Running one needs no torch."""

import hashlib
import json
from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np
import safetensors.numpy

from rtbcore import InputError
from rtbcore.utils.files import File, resolve_path, validate_keys, write_atomically

Weights = list[np.ndarray]  # of a ReLU perceptron: weight, bias, weight, bias and so on
LearningCurve = list[tuple[int, float]]  # at each checkpoint: updates done, share of the optimum on training flights

METADATA_KEY = "rtb-policy"
FORMAT_VERSION = 2
SCORE_TOLERANCE = 0.005  # as a share of the optimum


def compute_action_scores(weights: Weights, observations: np.ndarray) -> np.ndarray:
    """Return the network's score for each action, for one or several `observations`. A policy takes the argmax."""
    x = observations
    for index in range(0, len(weights), 2):
        if index > 0:
            x = np.maximum(x, 0)
        x = x @ weights[index] + weights[index + 1]
    return x


def select_checkpoint(curve: LearningCurve) -> int:
    """Return the index in `curve` of the checkpoint to keep, which is 0 if none beats the untrained policy.

    That is the latest within SCORE_TOLERANCE of the best: so small a lead is noise, and later ones have converged more.
    """
    scores = [score for _, score in curve]
    min_score = max(scores) - SCORE_TOLERANCE
    return max(index for index, score in enumerate(scores) if index == 0 or min_score <= score > scores[0])


def create_middle_action_weights(weights: Weights) -> Weights:
    """Return a network shaped like `weights` that always takes the middle action: it holds λ₀ or follows the plan."""
    zeroed = [np.zeros_like(weight) for weight in weights]
    last_bias = zeroed[-1]
    last_bias[..., last_bias.size // 2] = 1
    return zeroed


@dataclass(frozen=True, eq=False)
class Policy:
    """The result of `train`, which `from_policy` runs.

    Attributes:
        agent: The built-in learner that runs it: "sac", "dqn" or "drlb".
        params: That learner's parameters.
        protocol: A description of the protocol that it was trained under.
        seed: The seed of the training.
        trained_on: Each campaign's name, source, auctions, clicks and cost.
        curve: The learning curve.
        marks: Hashes of training rows, by which a replay refuses to test on them: see `rtbcore.agents.overlap`.
        weights: Those of the network that acts.
        curve_share_of: What the curve's figures are shares of. In a file of version 1 it is the value of the best
            fixed λ, which under first price is far below the optimum.
    """

    agent: str
    params: dict[str, Any]
    protocol: str
    seed: int
    trained_on: list[dict[str, Any]]
    curve: LearningCurve
    marks: list[int] = field(repr=False)
    weights: Weights = field(repr=False)
    curve_share_of: Literal["optimum", "best fixed lambda"] = "optimum"

    def record(self) -> dict[str, Any]:
        """Return all but the weights, under the keys of the file format."""
        return {
            "agent": self.agent,
            "params": self.params,
            "protocol": self.protocol,
            "seed": self.seed,
            "trained_on": self.trained_on,
            "curve": self.curve,
            "marks": self.marks,
            "curve_share_of": self.curve_share_of,
        }

    def save(self, path: File) -> None:
        """Write the policy to `path`. An existing file is replaced atomically."""
        record = json.dumps(self.record())
        header = {"version": FORMAT_VERSION, "sha256": _compute_checksum(record, self.weights), "record": record}
        tensors = {str(index): np.ascontiguousarray(weight) for index, weight in enumerate(self.weights)}
        with write_atomically(path) as temporary:
            temporary.write_bytes(safetensors.numpy.save(tensors, {METADATA_KEY: json.dumps(header)}))

    @classmethod
    def load(cls, path: File) -> "Policy":
        """Read the policy at `path`. A missing, damaged, foreign or too new file raises `InputError`."""
        if not resolve_path(path).is_file():
            raise InputError(f"{path}: no such file")
        try:
            record, weights = _read_file(path)
            policy = cls(
                agent=record["agent"],
                params=record["params"],
                protocol=record["protocol"],
                seed=record["seed"],
                trained_on=record["trained_on"],
                curve=[(updates, score) for updates, score in record["curve"]],
                marks=record["marks"],
                weights=weights,
                curve_share_of=record["curve_share_of"],
            )
            validate_keys(record, policy.record())
            return policy
        except InputError:
            raise
        except safetensors.SafetensorError as error:
            raise InputError(f"{path} is truncated, or is not a policy of `rtb train` ({error})") from error
        except (KeyError, TypeError, AttributeError, ValueError) as error:
            raise InputError(f"{path} is damaged: its record cannot be read ({error!r})") from error


def validate_output_path(path: File) -> None:
    """Raise `InputError` if `path` is a non-empty file that is not a policy."""
    file = resolve_path(path)
    if not file.is_file() or file.stat().st_size == 0:
        return
    try:
        with safetensors.safe_open(file, "np") as tensor_file:
            is_policy = METADATA_KEY in (tensor_file.metadata() or {})
    except safetensors.SafetensorError:
        is_policy = False
    if not is_policy:
        raise InputError(f"cannot write {path}: the file there is not a policy; name another, or delete it first")


def _read_file(path: File) -> tuple[dict[str, Any], Weights]:
    """Return the record and the weights at `path`, after validating its version and checksum."""
    with safetensors.safe_open(resolve_path(path), "np") as file:
        metadata = file.metadata() or {}
        if METADATA_KEY not in metadata:
            raise InputError(f"{path} is another program's safetensors file, not a policy of `rtb train`")
        header = json.loads(metadata[METADATA_KEY])
        if header["version"] not in range(1, FORMAT_VERSION + 1):
            raise InputError(
                f"{path} is a policy of format version {header['version']}, and this rtb reads "
                f"up to version {FORMAT_VERSION}: it was written by a newer rtb, so upgrade"
            )
        weights = [file.get_tensor(str(index)) for index in range(len(file.keys()))]
    if header["sha256"] != _compute_checksum(header["record"], weights):
        raise InputError(f"{path} is damaged: its checksum does not match")
    validate_keys(header, ("version", "sha256", "record"))
    return _migrate_record(json.loads(header["record"]), header["version"]), weights


def _migrate_record(record: dict[str, Any], version: int) -> dict[str, Any]:
    """Convert the record of a policy file of any `version` to the newest."""
    if version == 1:
        record.setdefault("curve_share_of", "best fixed lambda")
    if version <= 2:
        record["params"].setdefault("lam0_factor", 1.0)  # a file that lacks these two was trained with these values
        record["params"].setdefault("return_steps", 1)
        if record["agent"] == "drlb" and "reward" in record["params"]:
            record["params"]["reward"] = "paper"  # any other value played no part in the training
    return record


def _compute_checksum(record: str, weights: Weights) -> str:
    digest = hashlib.sha256(record.encode())
    for weight in weights:
        digest.update(f"{weight.dtype}{weight.shape}".encode())
        digest.update(weight.tobytes())
    return digest.hexdigest()
