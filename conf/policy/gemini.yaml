name: openai
provider: gemini
base_url: https://generativelanguage.googleapis.com/v1beta/openai/
api_key_env: GEMINI_API_KEY
model: gemini-3.1-pro-preview
max_tokens: 32768
