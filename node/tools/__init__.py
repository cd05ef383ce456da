"""Commands that look at a run or a machine from outside: doctor, bench, explain, verify, eval,
download and pages."""
