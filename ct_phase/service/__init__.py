"""`ct-phase serve`: receives studies, classifies their volumes, and forwards them according to the routing rules.

receiver -> spool -> router (classification, study_state, routing, reports) -> outbox -> forwarder
"""
