"""The output of the commands: tables, figures, reports and exported files."""
