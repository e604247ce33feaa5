"""What a judge may see of an attempt, and the read-only tools with which it looks."""

from evalenv_audit.inquiry.dossier import Dossier
from evalenv_audit.inquiry.items import KINDS
from evalenv_audit.inquiry.tools import EvidenceTools

__all__ = ["KINDS", "Dossier", "EvidenceTools"]
