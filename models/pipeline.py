"""The path of a part or a caption, up to its scores. Start at `Pipeline._assess`."""

from collections.abc import Collection, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, replace
from typing import Self

from memetag.models.assessment import NO_CLASS, Assessment, GateResult
from memetag.models.bank import embedding, packing
from memetag.models.budget import DETECTOR_SECONDS, Budget
from memetag.models.bundles.bundle import Bundle
from memetag.models.bundles.manifest import MEME, Needs
from memetag.models.bundles.registry import chosen_bundle
from memetag.models.captions import Caption
from memetag.models.detectors import Detector, Finding, load_detector
from memetag.models.encoders.encoder import Encoder, PictureEncoder, TextEncoder
from memetag.models.errors import BadPost
from memetag.models.extraction import Extraction
from memetag.models.features import Features, Frame
from memetag.models.job import Job, Outcome
from memetag.models.judge import Judge, Judged
from memetag.models.ocr.reader import Ocr
from memetag.models.post import Content
from memetag.models.proof import proven_runtime
from memetag.models.runtime.device import Runtime, fingerprint
from memetag.models.settings import ModelSettings

_LONGEST_EVIDENCE = 400  # characters
# Most sentences that seem to span a caption and a picture are two that have nothing to do with each
# other. So their margins are lowered, by what `benchmarks/caption_spans.py` shows to be enough.
SPAN_PENALTY = 1.5


@dataclass(frozen=True, kw_only=True)
class _Scored:
    """A detector's calibrated scores for one frame."""

    frame: Frame
    scores: dict[str, float]
    finding: Finding
    unexamined: Collection[str]

    def evidence(self, score: str) -> str:
        words = self.finding.evidence.get(score) or " ".join(self.frame.text.split())
        return words if len(words) <= _LONGEST_EVIDENCE else f"{words[:_LONGEST_EVIDENCE]}…"


class Pipeline:
    """Safe to call from several threads. Each part has a thread to itself."""

    def __init__(
        self, bundle: Bundle, runtime: Runtime, judge: Judge, gate_sample_rate: float = 0
    ) -> None:
        self.bundle = bundle
        self.runtime = runtime
        self.judge = judge
        self._gate_sample_rate = gate_sample_rate
        self._pool = ThreadPoolExecutor(runtime.threads, "memetag")
        ocr = self._pool.submit(Ocr.load, runtime)  # while the detectors load
        specs = bundle.manifest.detectors
        self.detectors = [load_detector(spec, bundle.files, runtime) for spec in specs]
        self.ocr = ocr.result()
        self.features_fingerprint = self.ocr.fingerprint
        encoders = sorted(e.fingerprint for e in self.encoders("picture", "words", "meme"))
        self.scores_fingerprint = fingerprint(
            self.ocr.fingerprint, encoders, bundle.digest, gate_sample_rate, packing.NAME
        )
        self._for_the_bank = {
            encoder.fingerprint
            for detector in self.detectors
            if detector.spec.options.get("encoder") == embedding.ENCODER
            for encoder in detector.encoders
            if isinstance(encoder, PictureEncoder)
        }

    @classmethod
    def load(cls, settings: ModelSettings, *, shared: bool = False) -> Self:
        """If `shared`, the caller starts the other `runtime.processes`."""
        bundle = chosen_bundle(settings)
        judge = Judge.of(bundle, settings)
        runtime = proven_runtime(settings, bundle, settings.processes if shared else 1)
        return cls(bundle, runtime, judge, settings.gate_sample_rate)

    def encoders(self, *needs: Needs) -> list[Encoder]:
        return list(dict.fromkeys(e for d in self._needing(*needs) for e in d.encoders))

    def assess(self, jobs: Sequence[Job]) -> list[Outcome | BadPost]:
        """A bad post is returned in its place. A fault of our own is raised."""
        heavy = all(job.lane == "heavy" for job in jobs)
        return list((map if heavy else self._pool.map)(self._outcome, jobs))

    def submit(self, content: Content | Caption) -> Future[Assessment | BadPost]:
        return self._pool.submit(self.result, content)

    def result(self, content: Content | Caption) -> Assessment | BadPost:
        """On the caller's thread."""
        outcome = self._outcome(Job(content=content))
        return outcome if isinstance(outcome, BadPost) else outcome.assessment

    def assess_words(self, text: str) -> Assessment:
        """A picture's words with no picture, by the detectors that can do without one."""
        extraction = Extraction(Content(image=b""), self.runtime)
        features = Features(frames=(Frame(index=0, text=text),))
        return self._assessment(*_detect(self._for_words_alone(), extraction, features, [0]))

    def judge_caption(
        self,
        caption: Caption,
        own: Assessment | BadPost,
        parts: Sequence[Judged],
        *,
        cached: bool = False,
    ) -> Judged:
        """From its `own` result and its spans, which are short and take the caller's thread."""
        spans = [self.result(span) for span in self.judge.spans(caption, own, parts)]
        return self.judge.caption(caption, [own, *spans], parts, cached=cached and not spans)

    def _outcome(self, job: Job) -> Outcome | BadPost:
        try:
            if isinstance(job.content, Caption):
                return self._assess_caption(job, job.content)
            return self._assess(job, job.content)
        except BadPost as error:
            error.__cause__ = error.__context__ = None  # tracebacks would hold on to the image
            return error.with_traceback(None)

    def _assess(self, job: Job, content: Content) -> Outcome:
        extraction = Extraction(content, self.runtime, light=job.lane == "light")
        features = job.features or extraction.read(
            self.ocr, self.encoders("words"), self.encoders("picture")
        )
        every_frame = [frame.index for frame in features.frames]
        with_words = [frame.index for frame in features.with_words]

        features, by_picture = _detect(self._needing("picture"), extraction, features, every_frame)
        features, by_words = _detect(self._needing("words"), extraction, features, with_words)
        memes = self._past_gate(by_words, with_words)
        scored = memes or (with_words if self._is_sampled(content) else [])
        features, by_meme = _detect(self._needing("meme"), extraction, features, scored)

        counted, gated_out = (by_meme, []) if memes else ([], by_meme)
        return Outcome(
            features=features,
            assessment=self._assessment(features, by_picture + by_words + counted, gated_out),
            encoded=features is not job.features,
            seconds=dict(extraction.watch.seconds),
        )

    def _assess_caption(self, job: Job, caption: Caption) -> Outcome:
        extraction = Extraction(Content(image=b""), self.runtime, light=job.lane == "light")
        features = job.features or Features(frames=(Frame(index=0, text=caption.text),))
        features, scored = _detect(self._for_words_alone(), extraction, features, [0], caption)
        unjudged = ("text",) if caption.cut or not scored else ()
        examined = replace(features, unexamined=features.unexamined + unjudged)
        return Outcome(
            features=features,
            assessment=self._assessment(examined, scored),
            encoded=features is not job.features,
            seconds=dict(extraction.watch.seconds),
        )

    def _for_words_alone(self) -> list[Detector]:
        detectors = self._needing("words")
        return [d for d in detectors if all(isinstance(e, TextEncoder) for e in d.encoders)]

    def _needing(self, *needs: Needs) -> list[Detector]:
        return [detector for detector in self.detectors if detector.spec.needs in needs]

    def _past_gate(self, scored: Sequence[_Scored], frames: list[int]) -> list[int]:
        if not (gate := self.bundle.manifest.gate):
            return frames
        threshold = gate.scores[MEME].threshold
        return [s.frame.index for s in scored if MEME in s.scores and s.scores[MEME] >= threshold]

    def _is_sampled(self, content: Content) -> bool:
        """The sample of gated-out images goes by the hash, so every worker takes the same."""
        return int(content.sha256[:8], 16) < self._gate_sample_rate * 16**8

    def _assessment(
        self, features: Features, scored: Sequence[_Scored], gated_out: Sequence[_Scored] = ()
    ) -> Assessment:
        """For each score, the worst frame decides."""
        worst = _worst(scored)
        gate = worst.pop(MEME, None)
        scores = {name: s.scores[name] for name, s in worst.items()}
        languages = {s.finding.language: len(s.frame.text) for s in scored if s.finding.language}
        return Assessment(
            text=features.text,
            unexamined=sorted({*features.unexamined, *(u for s in scored for u in s.unexamined)}),
            is_meme=bool(self._past_gate(scored, [])) if gate else None,
            gate=gate and GateResult(score=gate.scores[MEME], distance=gate.finding.distance),
            scores=scores,
            evidence={name: s.evidence(name) for name, s in worst.items() if s.frame.text},
            language=max(languages, key=languages.__getitem__, default=None),
            labels={
                task: label
                for s in worst.values()
                for task, label in s.finding.labels.items()
                if label != NO_CLASS and self._applies(task, scores)
            },
            tags=tuple(dict.fromkeys(tag for s in worst.values() for tag in s.finding.tags)),
            pdq=features.pdq,
            embedding=self._embedding(features),
            gated_out={name: s.scores[name] for name, s in _worst(gated_out).items()},
        )

    def _embedding(self, features: Features) -> str | None:
        """From a vector that a detector has needed. Nothing is encoded for it."""
        for frame in features.with_words:
            for name in self._for_the_bank & frame.vectors.keys():
                return embedding.embed(frame.vectors[name][0])
        return None

    def _applies(self, task: str, scores: Mapping[str, float]) -> bool:
        """Such as the group that is attacked, which a harmless meme does not have."""
        needed = [name for d in self.detectors for name in d.spec.labels_if.get(task, ())]
        limits = self.bundle.manifest.thresholds
        return not needed or any(name in scores and scores[name] >= limits[name] for name in needed)


def _detect(
    detectors: Sequence[Detector],
    extraction: Extraction,
    features: Features,
    frames: list[int],
    caption: Caption | None = None,
) -> tuple[Features, list[_Scored]]:
    """Each detector's scores for these frames, and the features with the vectors that it took."""
    scored = []
    for detector in detectors if frames else ():
        features = extraction.encoded(features, frames, detector.encoders)
        chosen = [frame for frame in features.frames if frame.index in frames]
        budget = Budget(seconds=DETECTOR_SECONDS)
        with extraction.watch.stage(detector.spec.name):
            findings = detector.detect(chosen, budget)
        for frame, finding in zip(chosen, findings, strict=True):
            if caption and caption.picture:
                margins = {name: margin - SPAN_PENALTY for name, margin in finding.margins.items()}
                finding = replace(finding, margins=margins)
            scores = detector.scores(frame, finding, caption=bool(caption))
            scored.append(
                _Scored(frame=frame, scores=scores, finding=finding, unexamined=budget.unexamined)
            )
    return features, scored


def _worst(scored: Sequence[_Scored]) -> dict[str, _Scored]:
    worst: dict[str, _Scored] = {}
    for each in scored:
        for name, score in each.scores.items():
            if name not in worst or score > worst[name].scores[name]:
                worst[name] = each
    return worst
