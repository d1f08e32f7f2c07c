name: batch
model: gpt-6.2-sol
