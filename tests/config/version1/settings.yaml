# Format version 1, with every setting. Every later release must read this file unchanged.
version: 1
aggressiveness: urgent
memory_limit: 8 GiB
max_single_allocation: 1.5 GB
max_cache: 268435456
mode: spill_everything
profiling: true
command_lanes: 2
command_queue_length: 5
defaults:
  max_size: 2 GiB
  overallocation: 0.25
workspaces:
  train:
    initial_size: 512 MiB
    min_size: 64m
    max_size: none
    overallocation: 0.5
    learning: over_time
    cycles_before_initialization: 7
    spill: external
    retain_cycles: 1
    on_escape: warn
    memory_limit: 4Gi
    on_limit: raise_at_exit
    aggressiveness: peaceful
    alignment: 128
    huge_pages: never
    location: file
    directory: /var/tmp/scratch
    mode: bypass
  Données:
    learning: none
