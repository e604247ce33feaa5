"""What the audit, the judge and the harness all use: text, JSON, fields, values and access to models."""
