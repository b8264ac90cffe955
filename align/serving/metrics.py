"""The server's Prometheus metrics."""

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector

from align.engine.llm_engine import LLMEngine

LATENCY_BUCKETS = (0.01, 0.03, 0.1, 0.3, 1, 3, 10, 30, 100)


class ServerMetrics:
    def __init__(self, engine: LLMEngine) -> None:
        self.registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)
        self.requests = Counter(
            "align_requests", "By status; 499 is a client disconnect", ["status"], registry=registry
        )
        self.tokens = Counter(
            "align_tokens", "Prompt and completion tokens", ["kind"], registry=registry
        )
        self.latency = Histogram(
            "align_request_seconds", "Of status 200", buckets=LATENCY_BUCKETS, registry=registry
        )
        manager = engine.kv_cache_manager
        for name, description, get_value in [
            ("align_running", "Completions in the batch", lambda: len(manager.sequences)),
            ("align_waiting", "Completions in the queue", lambda: len(engine.scheduler.waiting)),
            ("align_prefills_saved", "Prefix cache hits", lambda: manager.prefix_cache.hit_count),
        ]:
            Gauge(name, description, registry=registry).set_function(get_value)
