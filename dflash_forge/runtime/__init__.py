"""The only place with torch: drafter model, target adapter, decode loop, traces and search."""
