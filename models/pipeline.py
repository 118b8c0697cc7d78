"""The path of a post, from its content to its assessment, for a batch at a time."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Self

from memetag.models.assessment import Assessment, GateResult
from memetag.models.budget import TEXT_MODEL_SECONDS, Budget
from memetag.models.bundles.bundle import Bundle
from memetag.models.bundles.registry import chosen_bundle
from memetag.models.detectors.memetag import HARMFUL
from memetag.models.encoders.clip import Encoder
from memetag.models.errors import BadPost
from memetag.models.extraction import extract, with_embeddings
from memetag.models.features import Embedding, Features
from memetag.models.heads import Heads, MemeResult
from memetag.models.job import Job, Outcome, Stopwatch
from memetag.models.ocr.networks import OcrNetworks
from memetag.models.ocr.reader import Ocr
from memetag.models.policy import Policy
from memetag.models.runtime.device import Runtime, fingerprint
from memetag.models.settings import ModelSettings
from memetag.models.verdict import Judge

HATE_SPEECH = "hate_speech"


@dataclass(kw_only=True)
class _Work:
    """What is known of one post so far."""

    job: Job
    watch: Stopwatch = field(default_factory=Stopwatch)
    error: BadPost | None = None
    features: Features = field(default_factory=lambda: Features(frames=()))
    hate_speech: float | None = None
    text_budget: Budget = field(default_factory=lambda: Budget(seconds=TEXT_MODEL_SECONDS))
    gates: list[GateResult] = field(default_factory=list)  # one for each frame
    memes: list[MemeResult] = field(default_factory=list)  # one for each frame that is scored


class Pipeline:
    """Safe to call from several threads. Two batches at once keep every core busy."""

    def __init__(
        self, bundle: Bundle, runtime: Runtime, policy: Policy, gate_sample_rate: float = 0
    ) -> None:
        manifest = bundle.manifest
        self.bundle = bundle
        self.runtime = runtime
        self.judge = Judge(model=bundle.name, policy=policy)
        self._pool = ThreadPoolExecutor(runtime.threads, "memetag")
        heads = self._pool.submit(Heads, bundle, runtime.device)  # while the encoders load
        self.ocr = Ocr(OcrNetworks.load(runtime))
        self.gate_encoder = Encoder.load(manifest.gate.encoder, runtime)
        self.meme_encoder = Encoder.load(manifest.memetag.encoder, runtime)
        self.heads = heads.result()
        self.features_fingerprint = fingerprint(
            self.ocr.fingerprint, self.gate_encoder.fingerprint, self.meme_encoder.fingerprint
        )
        self.scores_fingerprint = fingerprint(
            self.features_fingerprint, bundle.digest, gate_sample_rate
        )
        self._gate_sample_rate = gate_sample_rate

    @classmethod
    def load(cls, settings: ModelSettings) -> Self:
        bundle = chosen_bundle(settings)
        judge = Judge.of(bundle, settings)
        pipeline = cls(bundle, Runtime.choose(settings), judge.policy, settings.gate_sample_rate)
        pipeline.judge = judge
        return pipeline

    def assess(self, jobs: Sequence[Job]) -> list[Outcome | BadPost]:
        """A bad post is returned in its place. A fault of our own is raised."""
        batch = [_Work(job=job) for job in jobs]
        self._each(self._read, batch)

        with_text = [work for work in batch if work.features.frames and not work.error]
        with Stopwatch.shared("gate", [work.watch for work in with_text]):
            gates = iter(self.heads.gate([e for w in with_text for e in self._gate_inputs(w)]))
        for work in with_text:
            work.gates = [next(gates) for _ in work.features.frames]

        memes = [work for work in with_text if self._scored(work)]
        if self.meme_encoder.fingerprint != self.gate_encoder.fingerprint:
            self._each(self._encode_memes, memes)
            memes = [work for work in memes if not work.error]
        with Stopwatch.shared("memetag", [work.watch for work in memes]):
            results = iter(self.heads.memetag([e for w in memes for e in self._meme_inputs(w)]))
        for work in memes:
            work.memes = [next(results) for _ in self._scored(work)]

        return [work.error or self._outcome(work) for work in batch]

    def _each(self, step: Callable[[_Work], None], batch: Sequence[_Work]) -> None:
        def guarded(work: _Work) -> None:
            try:
                step(work)
            except BadPost as error:
                work.error = error

        heavy = all(work.job.lane == "heavy" for work in batch)
        list((map if heavy else self._pool.map)(guarded, batch))

    def _read(self, work: _Work) -> None:
        content, encoder = work.job.content, self.gate_encoder
        watch, light = work.watch, work.job.lane == "light"
        features = work.job.features or extract(content, self.ocr, encoder, watch, light=light)
        work.features = with_embeddings(features, features.frames, content, encoder, watch, light)
        if texts := [frame.text for frame in features.frames]:
            with watch.stage(HATE_SPEECH):
                work.hate_speech = self.heads.hate_speech(*texts, budget=work.text_budget)

    def _encode_memes(self, work: _Work) -> None:
        frames = [work.features.frames[i] for i in self._scored(work)]
        light = work.job.lane == "light"
        work.features = with_embeddings(
            work.features, frames, work.job.content, self.meme_encoder, work.watch, light
        )

    def _past_gate(self, work: _Work) -> list[int]:
        threshold = self.bundle.manifest.gate.threshold
        return [i for i, gate in enumerate(work.gates) if gate.score >= threshold]

    def _scored(self, work: _Work) -> list[int]:
        """The frames for MemeTAG. The sample goes by the hash, so every worker takes the same."""
        sampled = int(work.job.content.sha256[:8], 16) < self._gate_sample_rate * 16**8
        return self._past_gate(work) or (list(range(len(work.gates))) if sampled else [])

    def _gate_inputs(self, work: _Work) -> list[Embedding]:
        return [frame.embeddings[self.gate_encoder.fingerprint] for frame in work.features.frames]

    def _meme_inputs(self, work: _Work) -> list[Embedding]:
        frames = work.features.frames
        return [frames[i].embeddings[self.meme_encoder.fingerprint] for i in self._scored(work)]

    def _outcome(self, work: _Work) -> Outcome:
        """The worst frame decides."""
        found = max(work.memes, key=lambda meme: meme.harmful, default=None)
        worst, sampled = (found, None) if self._past_gate(work) else (None, found)
        scores = {HARMFUL: worst.harmful} if worst else {}
        if work.hate_speech is not None:
            scores[HATE_SPEECH] = work.hate_speech
        labels = dict(worst.labels) if worst else {}
        if worst and worst.harmful < self.bundle.manifest.review_threshold:
            labels.pop("target", None)  # it is learnt from harmful memes, and others have none
        assessment = Assessment(
            text=work.features.text,
            unexamined=tuple(sorted({*work.features.unexamined, *work.text_budget.unexamined})),
            is_meme=worst is not None if work.gates else None,
            gate=max(work.gates, key=lambda gate: gate.score, default=None),
            scores=scores,
            risk=max(scores.values(), default=None),
            labels=labels,
            tags=worst.tags if worst else (),
            pdq=work.features.pdq,
            gated_out_score=sampled.harmful if sampled else None,
        )
        return Outcome(
            features=work.features,
            assessment=assessment,
            encoded=work.features is not work.job.features,
            seconds=dict(work.watch.seconds),
        )
