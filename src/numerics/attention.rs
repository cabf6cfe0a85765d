//! Where attention cuts its keys.
