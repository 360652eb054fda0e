"""Result files and corrections files."""
