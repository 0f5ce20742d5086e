"""Standalone C++ projects. Their text is in templates/, and these modules say what goes into it."""

from gemmweave.export.catalog import Request
from gemmweave.export.project import TARGETS, export
from gemmweave.export.subject import Phase, Subject

__all__ = ["TARGETS", "Phase", "Request", "Subject", "export"]
