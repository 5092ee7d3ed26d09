"""What every other folder uses: errors, types, files, threads and the checker of tables."""
