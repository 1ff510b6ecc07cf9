"""Adapters that give the plain networks OpenMMLab's backbone and head interfaces."""
