"""The application that the Celery tests run in a real worker."""

import os

from celery import Celery
from kombu import Exchange, Queue


def make_app(url, quorum=False):
    app = Celery("tests", broker=url, backend="rpc://", set_as_current=False)
    app.conf.update(task_acks_late=True, worker_prefetch_multiplier=2)
    if quorum:
        arguments = {"x-queue-type": "quorum"}
        app.conf.task_queues = [
            Queue("celery", Exchange("tasks", "topic"), "celery", queue_arguments=arguments)
        ]
        app.conf.update(task_default_exchange="tasks", task_default_exchange_type="topic")

    @app.task(name="add", shared=False)
    def add(first, second):
        return first + second

    return app


if "TEST_BROKER_URL" in os.environ:
    app = make_app(os.environ["TEST_BROKER_URL"], "TEST_QUORUM" in os.environ)
