"""What a run's owner does: prepare `data`, turn `recipes` into a run spec (`planning`), and sign
and amend it (`launching`). `documents` and `spec_file` read the files that an owner writes."""
