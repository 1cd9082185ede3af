"""What a taskset's author subclasses and calls: tasks, rewards, tools, users and judges."""
