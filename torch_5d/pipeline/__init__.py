"""Pipeline parallelism: a schedule is a table, and one executor runs any table."""
