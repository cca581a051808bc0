"""Runs every model and search at start, so that no request waits for loading or compilation."""

from dragoman.engine.job import Job
from dragoman.pipeline.models.model_manager import ModelManager
from dragoman.pipeline.pipeline import Pipeline
from dragoman.pipeline.score.handler import PreparedScore
from dragoman.pipeline.translate.handler import PreparedTranslation
from dragoman.text.language_id.identifier import load_language_identifier
from dragoman.v1 import translation_pb2 as pb

WARMUP_TEXT = "Ready."
WARMUP_HTML = "We are <b>ready</b>."
SHORT_DECODING = pb.Decoding(max_length=2)
# Between them, these use the kernels that the default search does not.
NON_DEFAULT_DECODINGS = (
    pb.Decoding(max_length=2, mbr=pb.Mbr()),
    pb.Decoding(max_length=2, exact=pb.Exact(max_expansions=9), min_length=2),
    pb.Decoding(max_length=9, constraints=pb.Constraints(required=["a"])),
)


def warm_up_pipeline(pipeline: Pipeline) -> None:
    """Load and run every model and search. Raises the first error, such as DamagedBundle."""
    load_language_identifier()
    models = pipeline.models
    for name in models.registry.names:
        warm_up_model(pipeline, models, name)
    for decoding in NON_DEFAULT_DECODINGS:
        request = pb.TranslateRequest(texts=[WARMUP_TEXT], decoding=decoding)
        _run_job(pipeline, PreparedTranslation(pipeline, models, request).job)
    item = pb.ScoreItem(source=WARMUP_TEXT, candidates=[pb.Candidate(text=WARMUP_TEXT)])
    _run_job(pipeline, PreparedScore(pipeline, pb.ScoreRequest(items=[item])).job)
    warm_up_shadow_arms(pipeline)


def warm_up_model(pipeline: Pipeline, models: ModelManager, name: str) -> None:
    """Load and run the model `name` of `models`, which need not be in service yet."""
    bundle = models.registry.get_bundle(name)
    if shortlist_variant := models.get_model(bundle).shortlist_variant:
        pipeline.engine.warm_up(shortlist_variant)
    requests = [
        pb.TranslateRequest(texts=[WARMUP_TEXT]),
        pb.TranslateRequest(
            texts=[WARMUP_TEXT], token_scores=True, alignment=bundle.manifest.has_attention
        ),
        pb.TranslateRequest(texts=[WARMUP_HTML], format=pb.FORMAT_HTML),
    ]
    for request in requests:
        request.model = name
        request.decoding.CopyFrom(SHORT_DECODING)
        _run_job(pipeline, PreparedTranslation(pipeline, models, request).job)


def warm_up_shadow_arms(pipeline: Pipeline) -> None:
    if not pipeline.shadow_runner:
        return
    models, experiments = pipeline.snapshot
    for experiment in experiments:
        for arm in experiment.shadow_arms:
            if shortlist_variant := models.get_model(arm.bundle).shortlist_variant:
                pipeline.shadow_runner.engine.warm_up(shortlist_variant)


def _run_job(pipeline: Pipeline, job: Job) -> None:
    """Run `job` without building a response, so that the request metrics do not count it."""
    pipeline.engine.submit(job, skip_admission=True)
    job.future.result()
    pipeline.engine.reset_throughput_estimate(job.model)
