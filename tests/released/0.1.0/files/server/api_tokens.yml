# Sample keys. Each is text, even where YAML would read a number.
api_key:
  - 0123
  - 'key-of-bo'
admin_key: 1e5
